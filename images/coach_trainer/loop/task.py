"""What the loop needs from a recipe, and the records that it gives back.

Steps and epochs count from 1.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from coach_pipeline.contract.params import Params


class TrainingTask(ABC):
    model: nn.Module  # On its device. Only parameters that require gradients are trained.
    params: Params  # Replaced when a live parameter is set, so read it at each use.
    example_names: Sequence[str]  # One for each training example, to name a batch that goes wrong.
    unit = "examples"  # What throughput counts,
    units_per_example: float = 1  # and how many of them an example is.
    # The most for all steps and validations. Steps are skipped evenly to end the schedule by then.
    max_seconds: float | None = None
    is_convolutional = False  # If so, bf16 is faster on a CPU however narrow the layers are.

    def prepare(self) -> None:  # noqa: B027
        """Do the work that comes once, before the first step."""

    def rate_factor(self, name: str) -> float:
        """Return the multiple of the learning rate at which the weight of that name learns."""
        return 1

    def expect(self, examples: Sequence[int], epoch: int) -> None:  # noqa: B027
        """Start to load the next step's examples, while this step runs."""

    @abstractmethod
    def losses(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        """Return the weighted terms of one batch's mean loss, which the loop adds up."""

    def validate(self) -> dict[str, float]:
        """Return the validation metrics. The first picks the best epoch; higher is better."""
        return {}


class MethodModule(nn.Module):
    """A method that runs a model, as a module, since torch exports and distributes only those."""

    def __init__(self, model: nn.Module, method: Callable[..., object]) -> None:
        super().__init__()
        self.model = model
        self.method = method

    def forward(self, *inputs: object) -> object:
        return self.method(*inputs)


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
