"""Has a release train a tiny `compact`: python -m tests.stored.make_compact NAME CHECKOUT

`spots` has a version with masks, a log, a review batch and a label set. `stopped` is the same work,
terminated part-way. `verdicts.jsonl` has what that release said of each held-out image, and
`fleet/dagster.yaml` is what it writes for a fleet.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

from benchmarks.line import Server
from coach_trainer.small_models import save_small_mobilenet
from tests.stored.make import HOME, store
from tests.support.helpers import ANNOTATIONS, wait_until

EPOCHS = 6
PARAMS = {"checkpoint": "../../base", "image_size": 64, "num_epochs": EPOCHS, "epoch_size": 160}
PARAMS |= {"time_limit": 0, "learning_rate": 0.01, "precisions": []}
WIDTH = 6
# Random weights would take megabytes in each file. A channel that starts at zero gets no gradient
# through its ReLU, so it stays at zero and compresses. Only the starting values are changed.
START_NARROW = f"""
import torch

def reset_parameters(conv, reset=torch.nn.Conv2d.reset_parameters):
    reset(conv)
    conv.weight.data[{WIDTH}:] = 0
    conv.weight.data[:, {WIDTH}:] = 0

torch.nn.Conv2d.reset_parameters = reset_parameters
"""
FLEET_SETTINGS = "from coach_pipeline.defs.instance import _fleet_settings as s; print(s(), end='')"


def save_narrow_mobilenet(folder):
    folder.mkdir()
    weights = load_file(save_small_mobilenet(folder) / "model.safetensors")
    for name, values in weights.items():
        if not name.endswith("running_var"):
            values[WIDTH:] = 0
        if values.ndim > 1:
            values[:, WIDTH:] = 0
    save_file(weights, folder / "model.safetensors")


def write_spots(folder, faulty, good):
    """Plates, with a COCO file that outlines the spot on each faulty one."""
    folder.mkdir(parents=True)
    rng = np.random.default_rng(list(folder.name.encode()))
    images, annotations = [], []
    for number in range(1, faulty + good + 1):
        pixels = 130 + rng.normal(0, 6, (64, 1)) + rng.normal(0, 3, (64, 64))
        image = Image.fromarray(pixels.astype(np.uint8))
        if number <= faulty:
            x, y = rng.integers(16, 48, 2).tolist()
            outline = [x - 10, y, x, y - 10, x + 10, y, x, y + 10]
            ImageDraw.Draw(image).polygon(outline, 30)
            shape = {"bbox": [x - 10, y - 10, 20, 20], "area": 200, "segmentation": [outline]}
            annotations.append({"id": number, "image_id": number, "category_id": 1} | shape)
        name = f"{folder.name}-{number:02}.jpg"
        image.save(folder / name, quality=90)
        images.append({"id": number, "file_name": name, "width": 64, "height": 64})
    coco = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "spot"}]}
    (folder / ANNOTATIONS).write_text(json.dumps(coco))


def is_in_the_last_epoch():
    events = "".join(path.read_text() for path in HOME.glob("runs/stopped/*/events.jsonl"))
    return events.count('"type":"epoch"') >= EPOCHS - 1


def make(checkout, site):
    (site / "sitecustomize.py").write_text(START_NARROW)
    variables = {"COACH_HOME": str(HOME), "PYTHONPATH": f"{checkout}:{checkout}/images:{site}"}
    environment = os.environ | variables
    python = [sys.executable, "-P"]
    command = [*python, "-m", "coach_pipeline"]

    def coach(*arguments):
        return subprocess.check_output([*command, *arguments], env=environment, text=True)

    save_narrow_mobilenet(HOME / "base")
    spots, stopped = HOME / "datasets/spots", HOME / "datasets/stopped"
    write_spots(spots / "train", faulty=12, good=6)
    write_spots(spots / "valid", faulty=6, good=6)
    settings = {"model": "compact", "processes": 1, "params": PARAMS}
    (spots / "coach.yaml").write_text(json.dumps(settings))
    shutil.copytree(spots, stopped)

    coach("train", spots, "--set=runner=local", "--set=promote=false")
    coach("models", "promote", "spots", "--force")
    verdicts = coach("predict", "spots", spots / "valid", "--format=verdicts")
    (HOME / "verdicts.jsonl").write_text(verdicts)

    training = [*command, "train", stopped, "--set=runner=local"]
    with subprocess.Popen(training, env=environment) as process:
        wait_until(is_in_the_last_epoch, 300)
        process.terminate()
    assert not any(HOME.glob("runs/stopped/*/training.json")), "It finished first. Try again."

    write_spots(HOME / "line/new", faulty=3, good=1)
    serve = [*command, "serve"]
    with Server(HOME / "inspections/spots", "spots", command=serve, **variables) as server:
        for path in sorted(HOME.glob("line/new/*.jpg")):
            server.ask(f"/inspect?part_id={path.stem}", path.read_bytes())
    (server.folder / "messages").unlink()
    coach("review", "spots", "--count=2")
    write_spots(HOME / "line/corrected", faulty=2, good=0)
    coach("labels", "add", "spots", HOME / "line/corrected")

    fleet_settings = subprocess.check_output([*python, "-c", FLEET_SETTINGS], env=environment)
    (HOME / "fleet").mkdir()
    (HOME / "fleet/dagster.yaml").write_bytes(fleet_settings)
    for path in HOME.rglob("events.jsonl"):  # Warnings say where the code is.
        path.write_text(path.read_text().replace(str(checkout), ""))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as site:
        store(lambda checkout: make(checkout, Path(site)))
