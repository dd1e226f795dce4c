"""Training beside a plain loop, and retraining beside the first run."""

import json
import math
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Row, Workplace, read_json
from benchmarks.presets import preset_run, train
from coach_pipeline import OwlVitParams
from coach_pipeline.datasets.formats.coco import ROBOFLOW_FILE


def _training(run: Path) -> tuple[float, str]:
    """The trainer's whole life, and the validation AP of its export in fp32."""
    seconds = read_json(run / "training.json")["seconds"]
    (choice,) = read_json(run / "model.json")["precisions"].values()
    return seconds, f"{seconds:.0f} s, AP {choice['scores']['fp32']['ap']:.3f}"


def measure(place: Workplace) -> Iterator[Row]:
    seconds, ours = _training(preset_run(place, "balanced"))
    command = [sys.executable, "-m", "benchmarks.baselines.transformers_owlvit"]
    began = time.perf_counter()
    ap = float(subprocess.check_output([*command, place.dataset, "balanced"]).split()[-1])
    plain = time.perf_counter() - began
    yield Row(
        "Training, cold cache", ours, f"{plain:.0f} s, AP {ap:.3f}", f"{plain / seconds:.2f}x", "4x"
    )


def measure_retraining(place: Workplace) -> Iterator[Row]:
    """The new images come from `test`, so this model is scored on `valid` alone."""
    first, folder = preset_run(place, "balanced"), place.folder / "retraining"
    shutil.rmtree(folder, ignore_errors=True)
    more = folder / "data"
    for split in ("train", "valid"):
        shutil.copytree(place.dataset / split, more / split, copy_function=shutil.copyfile)
    coco, test = (read_json(place.dataset / split / ROBOFLOW_FILE) for split in ("train", "test"))
    for image in test["images"][: math.ceil(len(coco["images"]) / 10)]:
        shutil.copyfile(
            place.dataset / "test" / image["file_name"], more / "train" / image["file_name"]
        )
        coco["images"].append(image | {"id": (id_ := f"new {image['id']}")})
        labels = (a for a in test["annotations"] if a["image_id"] == image["id"])
        coco["annotations"] += [a | {"id": f"new {a['id']}", "image_id": id_} for a in labels]
    (more / "train" / ROBOFLOW_FILE).write_text(json.dumps(coco))

    before, second = float((first / "seconds").read_text()), folder / "run"
    warm = OwlVitParams(checkpoint=str(first), warm_epochs=OwlVitParams().warm_epochs)
    after = train(more, second, place.folder / "caches" / "balanced", warm)
    (cold_seconds, cold), (warm_seconds, again) = _training(first), _training(second)
    yield Row(
        "Retraining, 10% more images", again, cold, f"{warm_seconds / cold_seconds:.0%}", "30%"
    )
    yield Row(
        "The same, with export and checks",
        f"{after:.0f} s",
        f"{before:.0f} s",
        f"{after / before:.0%}",
    )
