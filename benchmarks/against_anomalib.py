"""`anomaly` beside those of anomalib's models that need no hours of training."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import latency
from benchmarks.figures import Row, Workplace, read_json, spread
from benchmarks.runs import Trained, shared, trained
from benchmarks.thresholds import SETS, figures
from coach_pipeline import load_model
from coach_pipeline.contract.labels import SortedImages, SortedSplit
from coach_pipeline.tasks.scores import auroc

_TIMED_IMAGES = 3


def measure(model: str, place: Workplace) -> Iterator[Row]:
    for name in SETS:
        yield from compare(place, trained(place, shared(place, name), "auto"), model)


def compare(place: Workplace, ours: Trained, model: str) -> Iterator[Row]:
    """The baseline's threshold is set on test, to reject as many good parts as coach does."""
    splits = SortedImages.read(ours.run / "dataset.json").splits
    test = splits["test"]
    folder = place.folder / "anomalib" / f"{ours.name}-{model}"
    if not (folder / "scores.json").exists():
        _fit(model, splits, folder)
    scores = np.array(read_json(folder / "scores.json"))
    is_faulty = np.array([test.is_faulty(sample) for sample in test.samples])
    good = np.sort(scores[~is_faulty])[::-1]
    highest_passed = good[round(ours.result["false_rejects"] * len(good))]
    area = auroc(good, scores[is_faulty]).value
    escapes = (scores[is_faulty] <= highest_passed).mean()
    theirs = f"AUROC {area:.3f}, escapes {escapes:.1%}"
    yield Row(f"`{ours.name}`, against {model}", figures(ours), theirs, target="ahead")

    own = load_model(ours.run)
    ways = {"coach": own.inspect, model: latency.bare_graph(folder / "model.onnx")}
    times = latency.milliseconds(ways, [Path(one.path) for one in test.samples[:_TIMED_IMAGES]])
    first, second = (f"{median(each):.0f} ms" for each in times.values())
    yield Row(f"One part, in {own.precision}", first, second, spread(times[model], times["coach"]))


def _fit(model: str, splits: Mapping[str, SortedSplit], folder: Path) -> None:
    """It gets all the good training images, those that coach holds out too."""
    paths = {name: [sample.path for sample in split.samples] for name, split in splits.items()}
    images = {"train": paths["train"] + paths["valid"], "test": paths["test"]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "images.json").write_text(json.dumps(images))
    script = Path(__file__).parent / "baselines" / "anomalib_model.py"
    subprocess.run([os.environ["ANOMALIB_PYTHON"], script, model, folder], check=True, stdout=2)
