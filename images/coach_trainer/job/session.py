"""A recipe's trainer half, and all that it is given to do a job."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch

from coach_pipeline.contract.events import Artifact, Event, Progress
from coach_pipeline.contract.job import Job
from coach_runtime.storage import file_sha256
from coach_trainer.host.lifeline import Lifeline
from coach_trainer.loop import TrainingTask
from coach_trainer.loop.weights import load_weights

T = TypeVar("T")


class BaseTrainer(ABC):
    """`Job.trainer` names a callable that builds one from a Session."""

    model: torch.nn.Module
    optional_weights: tuple[str, ...] = ()  # Prefixes of parts that a run to start from may lack.
    retired_weights: tuple[str, ...] = ()  # Prefixes of parts that only earlier releases stored.

    def start_from(self, weights: Path) -> None:
        """Take on an earlier run's tuned weights."""
        load_weights(self.model, weights, self.optional_weights)

    @abstractmethod
    def export(self) -> dict[str, Any]:
        """Write and announce the model's files. Returns the recipe's own manifest fields."""


class RecipeTrainer(BaseTrainer, TrainingTask):
    """For a model that the loop trains."""


class FittedTrainer(BaseTrainer):
    """For a model that is fitted in one go, with no loop. It keeps what it learns in buffers."""

    @abstractmethod
    def fit(self) -> dict[str, Any]:
        """Returns results to show."""

    def start_from(self, weights: Path) -> None:
        """A fit does not depend on where it starts."""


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
