"""`trm` with default settings on 4x4 Sudoku, through podman, scored on the test split.

Usage: python -m benchmarks.sudoku. One epoch and none are the baselines.
"""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.measure import UNTUNED, coach, measured
from coach_pipeline import Trm


def read(split: Path, key: str) -> list[list[int]]:
    return [json.loads(line)[key] for line in split.read_text().splitlines()]


def report(run: str, test: Path) -> None:
    model, puzzles, solutions = Trm.load(run), read(test, "input_ids"), read(test, "target_ids")
    for recursions in (None, 1, 2, 3, 4, 8, 16):
        answers = model.infer_batch(puzzles, recursions=recursions)
        solved = sum(answer == wanted for answer, wanted in zip(answers, solutions, strict=True))
        print(f"  recursions {recursions or 'until it halts'}: {solved} of {len(puzzles)} solved")


def main(scratch: Path) -> None:
    os.environ.setdefault("COACH_HOME", str(scratch))
    coach("image", "build", "trm")
    coach("sudoku", data := scratch / "sudoku")
    grids = {f.stem: set(map(tuple, read(f, "target_ids"))) for f in sorted(data.glob("*.jsonl"))}
    counts = {split: len(solutions) for split, solutions in grids.items()}
    print(f"Solution grids: {counts}, {len(set().union(*grids.values()))} different in all")
    options = ["--set=runner=podman", "--set=promote=false"]
    with measured() as cost:
        trained = coach("train", data, *options)
    print(f"Trained: {cost}; valid: {trained['metrics']['exact_match']}")
    report(trained["run_dir"], data / "test.jsonl")
    for title, settings in (("One epoch", ["--set=num_epochs=1"]), ("Untrained", UNTUNED)):
        print(title)
        shorter = coach("train", data, *options, *settings)
        report(shorter["run_dir"], data / "test.jsonl")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
