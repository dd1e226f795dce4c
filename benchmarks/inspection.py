"""`anomaly` beside anomalib's PatchCore, and `classifier`."""

import json
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import latency
from benchmarks.figures import Row, Workplace, read_json, spread
from benchmarks.runs import Trained, shared, trained
from coach_pipeline import load_model
from coach_pipeline.contract.labels import SortedImages
from coach_pipeline.tasks.scores import auroc

TILES = "magnetic-tile-ad"
_TIMED_IMAGES = 6


def _subset(place: Workplace, count: int, with_test: bool) -> Path:
    """Links to an even spread of the good training images."""
    source = shared(place, TILES)
    if not (folder := place.folder / f"tiles-{count}{'-tested' * with_test}").exists():
        (folder / "train/good").mkdir(parents=True)
        images = sorted((source / "train/good").iterdir())
        for image in (images[n * len(images) // count] for n in range(count)):
            (folder / "train/good" / image.name).symlink_to(image)
        for name in ("test", "ground_truth") if with_test else ():
            (folder / name).symlink_to(source / name)
    return folder


def _rates(run: Trained) -> str:
    metrics = run.result["metrics"]
    text = f"AUROC {metrics['test_auroc']:.3f}"
    text += f", passes {metrics['test_escape_rate']:.0%} of faulty parts"
    text += f", rejects {metrics['test_false_reject_rate']:.1%} of good ones"
    if high := metrics.get("expected_false_rejects_high"):
        text += f" (promised at most {high:.1%})"
    return f"{text}; {run.cost}, {run.exported_mb():.0f} MB"


def measure(place: Workplace) -> Iterator[Row]:
    tiles = trained(place, shared(place, TILES), "auto")
    yield Row(f"`{TILES}`", _rates(tiles), target="0.90 in 3 min, 60 MB")
    yield Row(
        "The same from 16 good images", _rates(trained(place, _subset(place, 16, True), "auto"))
    )
    cells = trained(place, shared(place, "elpv-cls"), "auto")
    yield Row("`elpv-cls`", _rates(cells), target="0.95 in 3 min")


def measure_patchcore(place: Workplace) -> Iterator[Row]:
    """It gets all the good training images, those that coach holds out too."""
    ours, folder = trained(place, shared(place, TILES), "auto"), place.folder / "patchcore"
    splits = SortedImages.read(ours.run / "dataset.json").splits
    test = splits["test"]
    paths = [sample.path for sample in test.samples]
    if not (folder / "scores.json").exists():
        folder.mkdir(exist_ok=True)
        good = [sample.path for name in ("train", "valid") for sample in splits[name].samples]
        (folder / "images.json").write_text(json.dumps({"train": good, "test": paths}))
        script = Path(__file__).parent / "baselines" / "patchcore.py"
        subprocess.run([os.environ["ANOMALIB_PYTHON"], script, folder], check=True, stdout=2)
    scores = np.array(read_json(folder / "scores.json"))
    is_faulty = np.array([test.is_faulty(sample) for sample in test.samples])
    theirs = str(auroc(scores[~is_faulty], scores[is_faulty]))
    yield Row(
        "AUROC, against PatchCore",
        f"{ours.result['metrics']['test_auroc']:.3f}",
        theirs,
        target="ahead",
    )

    model = load_model(ours.run)
    ways = {"coach": model.inspect, "PatchCore": latency.bare_graph(folder / "patchcore.onnx")}
    times = latency.milliseconds(ways, [*map(Path, paths[:_TIMED_IMAGES])])
    own, other = (f"{median(each):.0f} ms" for each in times.values())
    yield Row(
        f"One image, in {model.precision}",
        own,
        other,
        spread(times["PatchCore"], times["coach"]),
        "1x",
    )


def measure_scaling(place: Workplace) -> Iterator[Row]:
    many, few = (
        trained(place, shared(place, TILES), "auto"),
        trained(place, _subset(place, 12, False), "auto"),
    )
    images = sorted((shared(place, TILES) / "test/good").iterdir())[:_TIMED_IMAGES]
    ways = {run.name: load_model(run.run, precision="fp32").inspect for run in (many, few)}
    figures = {
        "fp32 weights, MB": [
            (run.run / "model.onnx_data").stat().st_size / 1e6 for run in (many, few)
        ],
        "one image in fp32, ms": [*map(median, latency.milliseconds(ways, images).values())],
        "training, s": [read_json(run.run / "training.json")["seconds"] for run in (many, few)],
        "peak memory, GB": [run.result["peak_gb"] for run in (many, few)],
    }
    for (name, (a, b)), target in zip(figures.items(), ("1x", "1x", "11x", "1.5x"), strict=True):
        yield Row(
            f"117 good images against 12: {name}", f"{a:.1f}", f"{b:.1f}", f"{a / b:.2f}x", target
        )
