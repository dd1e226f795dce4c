"""The parameters of the `compact` recipe."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, cast

from pydantic import Field, field_validator, model_validator

from coach_pipeline.contract.params import (
    Accumulation,
    AverageDecay,
    BatchSize,
    LearningRate,
    LogInterval,
    Optimizer,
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


class Preset(NamedTuple):
    small_object: int  # The size that it gets, in pixels of the input.
    usual_object: int  # The size that the median object keeps.
    least_side: int  # Of a square with the input's area,
    least_side_with_masks: int
    views_of_each: int
    fewest_views: int
    minutes: int
    network: str


class CompactParams(Params):
    structural: ClassVar[tuple[str, ...]] = ("network",)
    added: ClassVar[tuple[str, ...]] = ("unknown_defects", "network", "diagonal_flips")
    presets: ClassVar[Mapping[str, Preset]] = {
        "fast": Preset(14, 20, 192, 224, 20, 2000, 3, "small"),
        "balanced": Preset(20, 40, 224, 288, 80, 12_000, 9, "small"),
        "best": Preset(28, 56, 288, 384, 240, 24_000, 40, "large"),
    }

    preset: Literal["fast", "balanced", "best"] = Field(
        default="balanced",
        description="`fast`, `balanced` or `best`: how large an input and how long a schedule.",
    )
    network: Literal["small", "large"] = Field(
        default="small", description="`small`, or `large`, which is the default of `best`."
    )
    time_limit: float | None = Field(
        default=None,
        description="Minutes for the whole run; 0 for no limit. By default, the preset's.",
    )
    num_epochs: int = Field(default=4, ge=1, description="Rounds of training, each then validated.")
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
    diagonal_flips: bool | None = Field(
        default=None,
        description="Let views swap rows and columns. By default, chosen from the data.",
    )
    precisions: Precisions = None
    batch_size: BatchSize = 4
    gradient_accumulation: Accumulation = 2
    optimizer: Optimizer = "muon"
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

    @model_validator(mode="after")
    def _apply_the_preset(self) -> Self:
        """Fill in its network, but leave that unset, so a later layer's preset replaces it."""
        if "network" not in self.model_fields_set:
            self.__dict__["network"] = self.presets[self.preset].network
        return self

    @classmethod
    def of_job(cls, values: dict[str, Any]) -> Self:
        kind = cls if "network" in values else FirstCompactParams
        return cast(Self, kind.model_validate(values))


class FirstCompactParams(CompactParams):
    """What the checkpoints and weights of the recipe's first release were made with."""

    presets: ClassVar[Mapping[str, Preset]] = {
        "fast": Preset(14, 0, 192, 224, 20, 1000, 6, "large"),
        "balanced": Preset(20, 0, 224, 288, 80, 4000, 18, "large"),
        "best": Preset(28, 0, 320, 416, 240, 12_000, 84, "large"),
    }

    num_epochs: int = 6
    gradient_accumulation: Accumulation = 1
    optimizer: Optimizer = "adamw"
