"""What the loop gives to its caller and its callbacks. Steps and epochs count from 1."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class StepRecord:
    step: int
    epoch: int
    loss: float
    terms: dict[str, float]
    learning_rate: float


@dataclass(frozen=True)
class EpochRecord:
    epoch: int
    step: int
    loss: float
    metrics: dict[str, float]
    seconds: float  # In steps alone, as is the throughput.
    units_per_second: float

    @property
    def score(self) -> float:
        """Higher is better: the first metric, or without one the lowest loss."""
        return next(iter(self.metrics.values()), -self.loss)


@dataclass(frozen=True)
class History:
    epochs: list[EpochRecord]
    best: EpochRecord
    stop_reason: str | None  # None if every epoch ran.

    @property
    def final_loss(self) -> float:
        return self.epochs[-1].loss


@dataclass(frozen=True)
class Snapshot:
    """Where training stands. What has not been measured is None."""

    step: int
    total_steps: int
    epochs_done: int
    paused: bool
    captured: bool
    capture_failures: int
    capture_failure: str | None
    unit: str
    units_per_second: float | None
    seconds_left: float | None
    step_seconds_mean: float | None
    step_seconds_median: float | None
    step_seconds_p95: float | None
    gpu_seconds: float | None
    peak_memory_gb: float
    peak_gpu_memory_gb: float | None


@dataclass
class Position:
    """The loop's own part of a checkpoint. Random state follows from the seed and `steps`."""

    steps: int = 0
    epochs: int = 0
    steps_in_epoch: int = 0
    epoch_loss_sum: float = 0.0
    epoch_seconds: float = 0.0
    epoch_examples: int = 0
    stop_reason: str | None = None
    finished: bool = False
    live_values: dict[str, Any] = field(default_factory=dict)
    rate_set_at: int | None = None  # The step from which a live learning rate decays.
    skipped_steps: int = 0  # Those of `steps` that were left out to keep to a time limit.

    def start_next_epoch(self) -> None:
        self.epochs += 1
        self.steps_in_epoch = self.epoch_examples = 0
        self.epoch_loss_sum = self.epoch_seconds = 0.0
