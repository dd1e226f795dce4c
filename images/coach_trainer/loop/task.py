"""What the loop needs from a recipe."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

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

    def prepare(self) -> None:  # noqa: B027
        """Do the work that comes once, before the first step."""

    def rate_factor(self, name: str) -> float:
        """The multiple of the learning rate at which the weight of that name learns."""
        return 1

    def expect(self, examples: Sequence[int], epoch: int) -> None:  # noqa: B027
        """These come at the next step, so they may be loaded while this one runs."""

    @abstractmethod
    def losses(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        """The weighted terms of one batch's mean loss, which the loop adds up."""

    def validate(self) -> dict[str, float]:
        """Metrics on the validation split. The first picks the best epoch; higher is better."""
        return {}
