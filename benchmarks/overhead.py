"""What `coach train` spends on other things than training, beside an earlier release."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.figures import Row, Workplace, read_json, spread
from benchmarks.measure import measured

RELEASE, TURNS = "37e6f2b", 2
ROOT = Path(__file__).resolve().parents[1]


def measure(place: Workplace) -> Iterator[Row]:
    """The two take turns, each in a new home."""
    release = source_of(place.folder, RELEASE)
    turns = [[_train(place, source) for source in (ROOT, release)] for _ in range(TURNS)]
    for name in turns[0][0]:
        ours, theirs = ([turn[side][name] for turn in turns] for side in (0, 1))
        yield Row(name, f"{median(ours):.3g}", f"{median(theirs):.3g}", spread(ours, theirs))


def source_of(below: Path, commit: str) -> Path:
    """Unpack an earlier commit, and return its folder."""
    folder = below / commit
    folder.mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def _train(place: Workplace, source: Path) -> dict[str, float]:
    home = place.folder / "overhead"
    shutil.rmtree(home, ignore_errors=True)
    environment = os.environ | {"COACH_HOME": str(home), "PYTHONPATH": str(source)}
    coach = [sys.executable, "-P", "-m", "coach_pipeline"]
    subprocess.check_output([*coach, "image", "build", "owlvit"], env=environment)
    with measured() as cost:
        command = [*coach, "train", str(place.dataset), "--model=owlvit", "--json"]
        result = json.loads(subprocess.check_output(command, env=environment))
    record = read_json(Path(result["run_dir"], "training.json"))
    in_steps = record["results"]["steps"] * record["results"]["step_seconds_mean"]
    return {
        "Seconds from the folder to the promoted model": cost.seconds,
        "Of those, outside the trainer's training job": cost.seconds - record["seconds"],
        "Of those, outside the optimiser's steps": cost.seconds - in_steps,
        "Peak memory, in GB": cost.peak_gb,
        "AP on valid": result["metrics"]["ap"],
        "AP on test": result["metrics"]["test_ap"],
    }
