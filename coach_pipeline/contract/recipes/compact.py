"""The parameters of the `compact` recipe."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator

from coach_pipeline.contract.params import (
    AverageDecay,
    BatchSize,
    LearningRate,
    LogInterval,
    Params,
    WeightDecay,
)
from coach_pipeline.contract.recipes.detector import (
    IMAGE_SIZE,
    HorizontalFlips,
    Precisions,
    TileOverlap,
    TileSize,
    VerticalFlips,
)

MIN_MINUTES = 0.5


class CompactParams(Params):
    added: ClassVar[tuple[str, ...]] = ("unknown_defects",)

    preset: Literal["fast", "balanced", "best"] = Field(
        default="balanced",
        description="`fast`, `balanced` or `best`: how large an input and how long a schedule.",
    )
    time_limit: float | None = Field(
        default=None,
        description="Minutes for the whole run; 0 for no limit. By default, the preset's.",
    )
    num_epochs: int = Field(default=6, ge=1, description="Rounds of training, each then validated.")
    epoch_size: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="Views in an epoch. By default, chosen from the dataset's size."
    )
    image_size: Annotated[int, Field(ge=64, le=4096)] | None = Field(
        default=None, description=IMAGE_SIZE
    )
    tile_size: TileSize = None
    tile_overlap: TileOverlap = 0.2
    masks: bool = Field(default=True, description="Learn masks too, if the labels have them.")
    unknown_defects: bool | None = Field(
        default=None,
        description="Also reject what is unlike any training image. By default, if enough of "
        "them have no objects.",
    )
    vertical_flips: VerticalFlips = None
    horizontal_flips: HorizontalFlips = None
    precisions: Precisions = None
    batch_size: BatchSize = 4
    learning_rate: LearningRate = 3e-3
    beta2: float = Field(default=0.99, ge=0, lt=1, description="Adam's beta2.")
    weight_decay: WeightDecay = 0.05
    moving_average: AverageDecay = 0.98
    log_interval: LogInterval = 10

    @field_validator("time_limit")
    @classmethod
    def _require_time_to_learn(cls, minutes: float | None) -> float | None:
        if minutes and minutes < MIN_MINUTES:
            raise ValueError(
                f"that is too short to learn anything. Give at least {MIN_MINUTES} minutes, and "
                "better 5 or more"
            )
        return minutes
