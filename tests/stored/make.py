"""Has coach make a tiny home from synthetic data: python -m tests.stored.make NAME [CHECKOUT]

Run it when a format gets a new version, and never change an older sample. With CHECKOUT, that
coach makes it.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from coach_pipeline.datasets.sudoku import write_sudoku
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from tests.small_models import save_small_owlvit
from tests.support import ROOT, TINY_TRM

HOME = Path("/tmp/coach-sample")  # The files record it.
DETECTOR = {"image_size": 96, "num_epochs": 8, "learning_rate": 0.003, "lora_layers": 1}


def make(checkout):
    def coach(*arguments):
        command = [sys.executable, "-c", "from coach_pipeline.cli import main; main()", *arguments]
        variables = {"COACH_HOME": str(HOME), "PYTHONPATH": str(checkout)}
        subprocess.run(command, cwd=checkout, env=os.environ | variables, check=True)

    save_small_owlvit(HOME / "base", width=16)
    write_synthetic_scratches(HOME / "datasets/parts", train=3, valid=2, boldness=3)
    write_sudoku(HOME / "datasets/puzzles", train=32, held_out=8)
    detector = DETECTOR | {"checkpoint": "../../base"}
    if "refiner_crops" in (checkout / "coach_pipeline/contract/owlvit.py").read_text():
        detector["refiner_crops"] = 0  # Its weights would be most of the sample.
    for name, settings in (
        ("parts", {"model": "owlvit", "params": detector}),
        ("puzzles", {"model": "trm", "params": TINY_TRM | {"num_epochs": 2}}),
    ):
        (HOME / "datasets" / name / "coach.yaml").write_text(json.dumps(settings))
        coach("train", HOME / "datasets" / name, "--set=runner=local")
        coach("models", "promote", name, "--force")
    for path in (HOME / "cache", HOME / "dagster", *HOME.glob("runs/*/*/previews")):
        shutil.rmtree(path)
    for path in HOME.rglob("report.html"):
        path.unlink()


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    HOME.mkdir()
    try:
        make(Path(sys.argv[2]).resolve() if sys.argv[2:] else ROOT)
        with tarfile.open(
            Path(__file__).with_name(f"{sys.argv[1]}.tar.xz"), "x:xz", preset=9
        ) as out:
            out.add(HOME, ".", filter=anonymous)
    finally:
        shutil.rmtree(HOME)
