"""Has a release run a tiny line on synthetic parts: python -m tests.stored.make_line NAME CHECKOUT

The home holds an `anomaly` and a `classifier` version, a server's log with a mark, a drift alarm,
label sets and a review batch. `verdicts.json` has what that release said of each held-out image.
"""

import json
import os
import subprocess
import sys

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.line import Server
from coach_trainer.small_models import save_small_dinov2
from tests.stored.make import HOME, store

FOLDERS = {
    "plates": {"train/good": 24, "valid/good": 12, "test/good": 6, "test/spot": 6},
    "sorted": {"train/ok": 12, "train/spot": 12, "valid/ok": 6, "valid/spot": 6},
}
TELL_OF_DRIFT = """
from coach_pipeline.automation import line
from coach_pipeline.home.layout import Home
line.tell_of_drift(Home(), "plates", line.latest_drift(Home().inspections("plates")))
"""


def write_plates(folder, count, brightness=130):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(list("/".join(folder.parts[-2:]).encode()))
    for number in range(count):
        pixels = brightness + rng.normal(0, 6, (64, 1)) + rng.normal(0, 3, (64, 64))
        image = Image.fromarray(pixels.astype(np.uint8))
        if folder.name == "spot":
            ImageDraw.Draw(image).circle(rng.uniform(16, 48, 2).tolist(), 9, 30)
        image.save(folder / f"{number:02}.jpg", quality=90)


def make(checkout):
    variables = {"COACH_HOME": str(HOME), "PYTHONPATH": f"{checkout}:{checkout}/images"}

    def python(*arguments):
        command = [sys.executable, "-P", *map(str, arguments)]
        return subprocess.check_output(command, env=os.environ | variables, text=True)

    def coach(*arguments):
        return python("-m", "coach_pipeline", *arguments)

    save_small_dinov2(HOME / "base")
    verdicts = {}
    for (name, counts), model in zip(FOLDERS.items(), ("anomaly", "classifier"), strict=True):
        dataset = HOME / "datasets" / name
        for folder, count in counts.items():
            write_plates(dataset / folder, count)
        params = {"checkpoint": "../../base", "image_size": 56, "precisions": []}
        (dataset / "coach.yaml").write_text(json.dumps({"model": model, "params": params}))
        coach("train", dataset, "--set=runner=local", "--set=promote=false")
        coach("models", "promote", name, "--force")
        held_out = sorted(set(dataset.glob("*/*/*")) - set(dataset.glob("train/*/*")))
        for line in map(json.loads, coach("predict", name, *held_out).splitlines()):
            verdicts[os.path.relpath(line["file"], HOME)] = [line["verdict"], line["score"]]
    (HOME / "verdicts.json").write_text(json.dumps(verdicts))

    write_plates(HOME / "line/dim", 50, brightness=90)
    command = [sys.executable, "-P", "-m", "coach_pipeline", "serve"]
    with Server(HOME / "inspections/plates", "plates", command=command, **variables) as server:
        for path in sorted(HOME.glob("line/dim/*")):
            _, answer = server.ask(f"/inspect?part_id=P-{path.stem}", path.read_bytes())
        server.ask(f"/marks?image_sha256={answer['image_sha256']}&verdict=ok", b"")
    (server.folder / "messages").unlink()
    python("-c", TELL_OF_DRIFT)
    coach("review", "plates", "--count=3")
    write_plates(HOME / "line/corrected/spot", 2)
    coach("labels", "add", "sorted", HOME / "line/corrected")


if __name__ == "__main__":
    store(make)
