"""What the loop needs from a recipe."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor, nn


class Task(Protocol):
    @property
    def model(self) -> nn.Module:
        """On the session's device. Only parameters that require gradients are trained or saved."""

    @property
    def example_names(self) -> Sequence[str]:
        """One for each training example, to name a batch that goes wrong."""

    def prepare(self) -> None:
        """Do the work that comes once, before the first step."""

    def losses(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        """The weighted terms of one batch's loss, which the loop adds up."""

    def validate(self) -> dict[str, float]:
        """Metrics on the validation split. The first picks the best epoch; higher is better."""
