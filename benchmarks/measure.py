"""Runs coach, and takes the time and peak memory of its processes, the container's included."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from coach_pipeline.cli.common import NOT_PASSED

COACH = Path(sys.executable).with_name("coach")
# One epoch at a rate that moves no weight.
UNTUNED = ["--set=num_epochs=1", "--set=learning_rate=1e-30"]


def coach(*arguments: object, **variables: str) -> Any:
    """Return the command's JSON. A model that the gate refuses is a result too."""
    command = [*map(str, [COACH, *arguments]), "--json"]
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE)
    if done.returncode != NOT_PASSED:
        done.check_returncode()
    return json.loads(done.stdout)


@dataclass
class Cost:
    seconds: float = 0.0
    peak_gb: float = 0.0

    def __str__(self) -> str:
        return f"{self.seconds:.0f} s, peak {self.peak_gb:.1f} GB"


def resident_gb() -> float:
    """The sum over this process, its children and any trainer: a container is nobody's child."""
    this = psutil.Process()
    trainers = [
        p for p in psutil.process_iter(["cmdline"]) if "coach_trainer" in (p.info["cmdline"] or ())
    ]
    total = 0
    for process in {this, *this.children(recursive=True), *trainers}:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 1e9


@contextmanager
def measured() -> Iterator[Cost]:
    cost, done = Cost(), threading.Event()

    def sample() -> None:
        while not done.wait(0.25):
            cost.peak_gb = max(cost.peak_gb, resident_gb())

    threading.Thread(target=sample, daemon=True).start()
    began = time.perf_counter()
    try:
        yield cost
    finally:
        cost.seconds = time.perf_counter() - began
        done.set()
