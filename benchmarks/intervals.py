"""Whether the 95% intervals hold 95% of the time, and what they cost, on simulated detectors.

Usage: python -m benchmarks.intervals [TRIALS]. The true AP is that of 30,000 simulated images.
"""

import contextlib
import io
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from coach_pipeline.contract.average_precision import Matches
from coach_pipeline.contract.labels import Annotation, Sample, Split
from coach_pipeline.tasks.detection.metrics import difference, resample, scores
from coach_pipeline.tasks.scores import Estimate

Results = list[dict[str, Any]]
ERRORS = (0.08, 0.1)  # Two detectors: how far each misplaces a box, as a share of its size.


def simulate(
    seed: int, images: int, classes: int = 3, objects: float = 4, guesses: int = 3
) -> tuple[Split, list[Results]]:
    """Some images are harder than others, for both detectors, and some classes rarer."""
    random, samples = np.random.default_rng(seed), []
    found: list[Results] = [[] for _ in ERRORS]
    shares = 1 / np.arange(1, classes + 1)
    for id_ in range(images):
        count, hardness = random.poisson(objects), random.uniform(0.5, 1.5)
        boxes = random.uniform([0, 0, 30, 30], [500, 380, 100, 100], (count + guesses, 4))
        labels = random.choice(classes, count + guesses, p=shares / shares.sum()).tolist()
        truth = zip(labels[:count], boxes.tolist(), strict=False)
        annotations = tuple(Annotation(label, tuple(box)) for label, box in truth)
        samples.append(Sample(id_, f"{id_}.jpg", "", "", 640, 480, annotations))
        for error, results in zip(ERRORS, found, strict=True):
            moved = boxes + random.normal(0, error * hardness, boxes.shape) * boxes[:, [2, 3, 2, 3]]
            scores = np.concatenate(
                [random.beta(4, 2 * hardness, count), random.beta(1, 4, guesses)]
            )
            results += (
                {"image_id": id_, "category_id": label, "bbox": box, "score": score}
                for label, box, score in zip(labels, moved.tolist(), scores.tolist(), strict=True)
            )
    return Split(category_ids=list(range(classes)), samples=samples), found


def _estimates(seed: int, images: int, resamples: int) -> list[Estimate]:
    split, found = simulate(seed, images)
    ours, theirs = (Matches(split, results) for results in found)
    draws = resample([ours, theirs], resamples)
    return [*scores(draws[0], ours), difference(draws[0], draws[1], images)]


def coverage(
    sizes: Sequence[int], trials: int, resamples: int, population: int
) -> list[list[float]]:
    """For each size, how often the intervals of AP, AP50 and a difference in AP hold the truth."""
    truths = [estimate.value or 0 for estimate in _estimates(0, population, 0)]
    table = []
    for size in sizes:
        held = []
        for seed in range(1, trials + 1):
            pairs = zip(_estimates(seed, size, resamples), truths, strict=True)
            held.append([(e.low or 0) <= truth <= (e.high or 0) for e, truth in pairs])
        table.append(np.mean(held, axis=0).tolist())
    return table


def time_one_pycocotools_pass(split: Split, results: Results) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        objects = [
            {
                "image_id": s.id,
                "category_id": a.label,
                "bbox": list(a.box_xywh),
                "area": 1,
                "iscrowd": 0,
            }
            for s in split.samples
            for a in s.annotations
        ]
        truth = COCO()
        truth.dataset = {
            "images": [{"id": sample.id} for sample in split.samples],
            "categories": [{"id": id_} for id_ in split.category_ids],
            "annotations": [{"id": id_, **one} for id_, one in enumerate(objects, start=1)],
        }
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
    return time.perf_counter() - began


def main(trials: int = 300) -> None:
    sizes = (30, 73, 300)
    for size, row in zip(sizes, coverage(sizes, trials, 1000, 30_000), strict=True):
        print("{} images: AP {:.1%}, AP50 {:.1%}, difference {:.1%}".format(size, *row), flush=True)
    time_large_splits()


def time_large_splits() -> None:
    for classes in (3, 80):
        split, (results, _) = simulate(0, 5000, classes, objects=7, guesses=93)
        began = time.perf_counter()
        resample([Matches(split, results)])
        ours = time.perf_counter() - began
        theirs = time_one_pycocotools_pass(split, results)
        print(f"5,000 images, {len(results):,} results, {classes} classes: matching and 1,000")
        print(
            f"  resamples {ours:.1f} s; pycocotools, with no resamples, {theirs:.1f} s", flush=True
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
