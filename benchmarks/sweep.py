"""A sweep of twelve trials beside one run of the defaults, each in a new home with no cache."""

import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.figures import Row, Workplace, results_on, scores
from benchmarks.measure import coach
from coach_pipeline import OwlVit


def measure(place: Workplace) -> Iterator[Row]:
    (single, once, defaults), (swept, result, best) = (_run(place, c) for c in ("train", "sweep"))
    states = Counter(trial["state"] for trial in result["trials"])
    epochs = sum(trial["epochs"] for trial in result["trials"])
    yield Row(
        f"A sweep: {dict(states)}, {epochs} epochs; the best has {result['best']['params']}",
        f"{swept:.0f} s; valid AP {result['metrics']['ap']:.3f}; test {best}",
        f"{single:.0f} s; valid AP {once['metrics']['ap']:.3f}; test {defaults}",
        f"{swept / single:.2f}x",
        "4x",
    )


def _run(place: Workplace, command: str) -> tuple[float, Any, str]:
    home = place.folder / "sweep" / command
    shutil.rmtree(home, ignore_errors=True)
    with patch.dict(os.environ, COACH_HOME=str(home)):
        began = time.perf_counter()
        result = coach(command, place.dataset, "--model=owlvit")
        seconds = time.perf_counter() - began
    test, model = place.split("test"), OwlVit.load(Path(result["run_dir"]))
    return seconds, result, scores(test, results_on(model, test))
