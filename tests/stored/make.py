"""Has a release make a tiny home from synthetic data: python -m tests.stored.make NAME CHECKOUT

Run it at each release that changes a format, and never change an older sample. One named
`release-...` also holds a stopped run, a second version, and that release's manual and examples.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from coach_pipeline import Control
from coach_pipeline.datasets.sudoku import write_sudoku
from coach_pipeline.datasets.synthetic import write_synthetic_scratches
from tests.support.helpers import TINY_TRM, wait_until
from tests.support.small_models import save_small_owlvit

HOME = Path("/tmp/coach-sample")  # The files record it.
# The refiner's weights would be most of the sample.
DETECTOR = {"image_size": 96, "num_epochs": 8, "learning_rate": 0.003, "refiner_crops": 0}


def make(checkout, is_release):
    def start(*arguments):
        variables = {"COACH_HOME": str(HOME), "PYTHONPATH": str(checkout)}
        command = [sys.executable, "-P", "-m", "coach_pipeline", *arguments]
        return subprocess.Popen(command, env=os.environ | variables)

    def coach(*arguments):
        assert start(*arguments).wait() in (0, 3)  # The gate may refuse so small a model.

    def train(name, *settings):
        return "train", HOME / "datasets" / name, "--set=runner=local", *settings

    save_small_owlvit(HOME / "base", width=16)
    write_synthetic_scratches(HOME / "datasets/parts", train=3, valid=2, boldness=3)
    write_sudoku(HOME / "datasets/puzzles", train=32, held_out=8)
    for name, settings in (
        ("parts", {"model": "owlvit", "params": DETECTOR | {"checkpoint": "../../base"}}),
        ("puzzles", {"model": "trm", "params": TINY_TRM | {"num_epochs": 2}}),
    ):
        (HOME / "datasets" / name / "coach.yaml").write_text(json.dumps(settings))
        coach(*train(name))
        coach("models", "promote", name, "--force")
    if is_release:
        add_the_rest(checkout, start, coach, train)


def add_the_rest(checkout, start, coach, train):
    coach(*train("puzzles", "--set=seed=1"))
    coach("models", "promote", "puzzles", "--force")

    earlier = set(HOME.glob("runs/parts/*/checkpoint.pt"))
    with start(*train("parts", "--set=num_epochs=100", "--set=early_stop_patience=0")) as stopped:
        (saved,) = wait_until(lambda: set(HOME.glob("runs/parts/*/checkpoint.pt")) - earlier)
        Control(saved.parent).pause()
        stopped.terminate()

    (HOME / "fleet").mkdir()
    settings = "from coach_pipeline.defs.instance import _fleet_settings as s; print(s(), end='')"
    with (HOME / "fleet/dagster.yaml").open("w") as file:
        subprocess.run([sys.executable, "-c", settings], cwd=checkout, stdout=file, check=True)
    ignored = shutil.ignore_patterns("*.png", "tables.py", "__pycache__")
    for name in ("docs", "examples"):
        shutil.copytree(checkout / name, HOME / "release" / name, ignore=ignored)
    shutil.copy(checkout / "README.md", HOME / "release")


def anonymous(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def remove_clutter():
    for path in (HOME / "cache", HOME / "dagster", *HOME.glob("runs/*/*/previews")):
        shutil.rmtree(path)
    for path in HOME.rglob("report.html"):
        path.unlink()
    for path in HOME.rglob("events.jsonl"):  # Libraries' warnings say where they are installed.
        path.write_text(path.read_text().replace(sys.prefix, "").replace(sys.base_prefix, ""))


def store(fill):
    """Pack the home that `fill` makes with a checkout, as the command line names them."""
    HOME.mkdir()
    try:
        fill(Path(sys.argv[2]).resolve())
        remove_clutter()
        path = Path(__file__).with_name(f"{sys.argv[1]}.tar.xz")
        with tarfile.open(path, "x:xz", preset=9) as out:
            out.add(HOME, ".", filter=anonymous)
    finally:
        shutil.rmtree(HOME)


if __name__ == "__main__":
    store(lambda checkout: make(checkout, sys.argv[1].startswith("release")))
