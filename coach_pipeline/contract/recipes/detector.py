"""The parameters that detectors share."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from coach_pipeline.contract.params import Params

IMAGE_SIZE = (
    "The side of a square with the input's area. Raise it for small objects. With null, coach "
    "chooses it."
)
Negatives = Annotated[
    int, Field(ge=0, description="Prompts for absent things that each training image is asked.")
]
VerticalFlips = Annotated[
    bool | None, Field(description="Let views be upside down. By default, chosen from the data.")
]
HorizontalFlips = Annotated[
    bool | None, Field(description="Let views be mirrored. By default, chosen from the data.")
]
TileSize = Annotated[
    Annotated[int, Field(ge=64)] | None,
    Field(description="Cut larger images into square tiles of this many pixels."),
]
TileOverlap = Annotated[
    float, Field(ge=0.05, le=0.5, description="The least share by which tiles overlap.")
]
Precisions = Annotated[
    list[Literal["int8", "fp16"]] | None,
    BeforeValidator(lambda v: [*filter(None, v.split(","))] if isinstance(v, str) else v),
    Field(description="Faster graphs to try: `[int8]` suits a CPU, and `[fp16]` a GPU."),
]


class DetectorParams(Params):
    added: ClassVar[tuple[str, ...]] = (
        "warm_epochs",
        "int8_features",
        "tile_size",
        "tile_overlap",
        "precisions",
    )

    lora_rank: int = Field(default=8, ge=1, le=1024, description="Rank of the LoRA adapters.")
    lora_alpha: float = Field(default=16, gt=0, description="Adapters are scaled by alpha / rank.")
    prompts: dict[str, str] = Field(
        default_factory=dict,
        description="A prompt to use in place of a class's name, such as `RBC: red blood cell`.",
    )
    negative_prompts: Negatives = 3
    views: int = Field(
        default=1,
        ge=1,
        le=16,
        description="Fixed views of each training image: itself, then flipped and cropped ones.",
    )
    vertical_flips: VerticalFlips = None
    horizontal_flips: HorizontalFlips = None
    warm_epochs: Annotated[int, Field(ge=1)] | None = Field(
        default=None, description="In place of `num_epochs`, when starting from a tuned model."
    )
    int8_features: bool = Field(
        default=False, description="On a CPU, run the frozen layers in int8 for training."
    )
    tile_size: TileSize = None
    tile_overlap: TileOverlap = 0.2
    precisions: Precisions = None

    @field_validator("prompts", mode="before")
    @classmethod
    def _accept_a_bare_key(cls, value: object) -> object:
        return {} if value is None else value  # As when every entry is commented out.
