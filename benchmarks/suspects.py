"""How many planted label mistakes the report lists first.

Usage: python -m benchmarks.suspects RUN_FOLDER CLASS CLASS... Of those classes' validation labels,
5% are corrupted: each is deleted, or given another of the classes, at random.
"""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from coach_pipeline.contract.average_precision import Matches, box_iou
from coach_pipeline.contract.labels import LabelledImages, Split
from coach_pipeline.tasks.detection.mistakes import ErrorAnalysis, find_suspects

SHARE, SEEDS, LIST_FACTOR = 0.05, 50, 3
Planted = tuple[str, int, tuple[float, ...]]


def corrupt(split: Split, labels: Sequence[int], seed: int) -> tuple[Split, list[Planted]]:
    random, samples = np.random.default_rng(seed), list(split.samples)
    pool = [(n, a) for n, s in enumerate(samples) for a in s.annotations if a.label in labels]
    planted: list[Planted] = []
    for index in random.choice(len(pool), round(SHARE * len(pool)), replace=False):
        image, victim = pool[index]
        kept = [a for a in samples[image].annotations if a is not victim]
        if is_swapped := random.random() < 0.5:
            other = int(random.choice([label for label in labels if label != victim.label]))
            kept.append(replace(victim, label=other))
        samples[image] = replace(samples[image], annotations=tuple(kept))
        planted.append(("swapped" if is_swapped else "deleted", image, victim.box_xywh))
    return Split(category_ids=split.category_ids, samples=samples), planted


def main(run: Path, names: Sequence[str]) -> None:
    dataset = LabelledImages.read(run / "dataset.json")
    results = json.loads((run / "predictions.json").read_bytes())
    stored = json.loads((run / "model.json").read_bytes())["thresholds"]
    thresholds = [stored[name] for name in dataset.classes]
    total, found = Counter[str](), Counter[str]()
    for seed in range(SEEDS):
        split, planted = corrupt(
            dataset.splits["valid"], [*map(dataset.classes.index, names)], seed
        )
        top = find_suspects(ErrorAnalysis(split, Matches(split, results)), thresholds)[
            : LIST_FACTOR * len(planted)
        ]
        for kind, image, box in planted:
            total[kind] += 1
            overlaps = box_iou([box], [s.box_xywh for s in top if s.image == image])
            found[kind] += bool((overlaps >= 0.5).any())
    print(
        f"{SEEDS} seeds, {total.total() // SEEDS} mistakes each, in a list {LIST_FACTOR} times that"
    )
    for kind in total:
        print(f"  {kind}: {found[kind]} of {total[kind]} found, {found[kind] / total[kind]:.1%}")
    print(f"  in all: {found.total() / total.total():.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
