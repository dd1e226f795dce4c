"""Has a release learn unknown defects: python -m tests.stored.make_unknown NAME CHECKOUT

It keeps an `anomaly` version with a crop and faulty examples, a `classifier` and a `compact` one.
`verdicts.json` has what each said of the images in `new`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from coach_trainer.small_models import save_small_dinov2
from tests.stored import make_compact
from tests.stored.make import HOME, store
from tests.stored.make_line import write_plates

FOLDERS = {
    "anomaly": {"train/good": 24, "valid/good": 8, "valid/spot": 2},
    "classifier": {"train/ok": 24, "train/spot": 12, "valid/ok": 8, "valid/spot": 6},
}
PATCHES = {"checkpoint": "../../base", "image_size": 140, "crop": [8, 8, 56, 56], "precisions": []}


def write_new_parts(folder):
    write_plates(folder / "good", 2)
    write_plates(folder / "spot", 1)
    write_plates(folder / "speck", 1)
    write_plates(folder / "stain", 1)
    for kind, radius, colour in (("speck", 2, "white"), ("stain", 8, (110, 150, 250))):
        image = Image.open(folder / kind / "00.jpg").convert("RGB")
        ImageDraw.Draw(image).circle((40, 24), radius, colour)
        image.save(folder / kind / "00.jpg", quality=90)


def make(checkout, site):
    (site / "sitecustomize.py").write_text(make_compact.START_NARROW)
    variables = {"COACH_HOME": str(HOME), "PYTHONPATH": f"{checkout}:{checkout}/images:{site}"}

    def coach(*arguments):
        command = [sys.executable, "-P", "-m", "coach_pipeline", *arguments]
        # `predict` exits with 1 if a frame gets `error`, which is a verdict to keep too.
        check = arguments[0] != "predict"
        options = {"env": os.environ | variables, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=check, **options).stdout

    save_small_dinov2(HOME / "base")
    make_compact.save_narrow_mobilenet(HOME / "mobilenet")
    for model, counts in FOLDERS.items():
        for folder, count in counts.items():
            write_plates(HOME / "datasets" / model / folder, count)
    make_compact.write_spots(HOME / "datasets/compact/train", faulty=12, good=24)
    make_compact.write_spots(HOME / "datasets/compact/valid", faulty=6, good=8)
    write_new_parts(HOME / "new")

    params = dict.fromkeys(FOLDERS, PATCHES)
    params["compact"] = make_compact.PARAMS | {"checkpoint": "../../mobilenet"}
    verdicts = {}
    for model, own in params.items():
        dataset = HOME / "datasets" / model
        settings = {"model": model, "processes": 1, "params": own}
        (dataset / "coach.yaml").write_text(json.dumps(settings))
        coach("train", dataset, "--set=runner=local", "--set=promote=false")
        coach("models", "promote", model, "--force")
        lines = coach("predict", model, HOME / "new", "--format=verdicts").splitlines()
        verdicts[model] = [*map(json.loads, lines)]
    (HOME / "verdicts.json").write_text(json.dumps(verdicts))
    for name in ("base", "mobilenet", "datasets", "runs"):
        shutil.rmtree(HOME / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as site:
        store(lambda checkout: make(checkout, Path(site)))
