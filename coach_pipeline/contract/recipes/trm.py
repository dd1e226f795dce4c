"""The `trm` recipe's parameters and dataset, as both halves know them."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from coach_pipeline.contract.params import (
    AverageDecay,
    BatchSize,
    Epochs,
    LearningRate,
    LiveRanges,
    LogInterval,
    Params,
    WeightDecay,
)
from coach_runtime.models.trm_graph import TokenShape
from coach_runtime.stored import Stored

IGNORED = -100  # A target that is neither trained on nor scored, as in PyTorch.


class TrmParams(Params):
    structural: ClassVar[tuple[str, ...]] = ("width", "layers", "mixer")
    live: ClassVar[LiveRanges] = {**Params.live, "halt_weight": (0, 100)}

    num_epochs: Epochs = 10
    batch_size: BatchSize = 64
    learning_rate: LearningRate = 3e-3
    weight_decay: WeightDecay = 0.1
    moving_average: AverageDecay = 0.99
    log_interval: LogInterval = 10
    width: int = Field(default=64, ge=16, le=4096, multiple_of=16, description="Features a token.")
    layers: int = Field(default=2, ge=1, le=64, description="Layers in the one small network.")
    mixer: Literal["mlp", "attention"] = Field(
        default="mlp",
        description="How tokens meet: `mlp` suits short grids, `attention` long ones.",
    )
    latent_steps: int = Field(
        default=2, ge=1, le=64, description="Updates of the latent state for each of the answer."
    )
    cycles: int = Field(
        default=2, ge=1, le=64, description="Updates of the answer in one recursion."
    )
    recursions: int = Field(
        default=4, ge=1, le=64, description="The most recursions. Each is supervised, and may halt."
    )
    halt_weight: float = Field(default=0.5, ge=0, description="The weight of the halting loss.")


class TokenPair(BaseModel):
    line: int
    input_ids: list[int]
    target_ids: list[int]


class PairSplits(Stored):
    """The run's dataset.json."""

    shape: TokenShape
    splits: dict[str, list[TokenPair]]


class TrmReference(Stored):
    """PyTorch's results for the first validation examples."""

    first_confidences: list[list[float]]  # Each token's, then the halting head's, at recursion 1.
    answers: list[list[int]]


def is_exact(answer: Sequence[int], target: Sequence[int]) -> bool:
    return len(answer) == len(target) and all(
        wanted in (found, IGNORED) for found, wanted in zip(answer, target, strict=True)
    )


def exact_match(answers: Sequence[Sequence[int]], pairs: Sequence[TokenPair]) -> float:
    exact = [is_exact(a, pair.target_ids) for a, pair in zip(answers, pairs, strict=True)]
    return sum(exact) / len(exact)
