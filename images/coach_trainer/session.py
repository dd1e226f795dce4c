"""All that a recipe is given to do a job."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from coach_pipeline.contract.events import Artifact, Event, Progress
from coach_pipeline.contract.files import file_sha256
from coach_pipeline.contract.job import Job
from coach_trainer.lifeline import Lifeline

T = TypeVar("T")


@dataclass(frozen=True)
class Session:
    job: Job
    run: Path
    cache: Path
    base: Path | None
    host_root: Path  # The dataset's host paths are readable below this folder.
    device: torch.device
    emit: Callable[[Event], None]
    lifeline: Lifeline

    def announce(self, name: str) -> None:
        """Report a finished file in the run folder. The host checks it against this hash."""
        self.emit(Artifact(name=name, sha256=file_sha256(self.run / name)))

    def track(self, task: str, items: Sequence[T]) -> Iterator[T]:
        """Yield the items and report progress, at most a hundred times."""
        total = len(items)
        self.emit(Progress(task=task, done=0, total=total))
        for done, item in enumerate(items, start=1):
            yield item
            if done * 100 // total > (done - 1) * 100 // total:
                self.emit(Progress(task=task, done=done, total=total))
