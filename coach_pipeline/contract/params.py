"""Training parameters, declared once for the Launchpad, coach.yaml, --set and the docs."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    field_validator,
    model_validator,
)

from coach_pipeline.contract.errors import SettingsError


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    choices = sorted(known)
    close = difflib.get_close_matches(name, choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return f"Unknown {kind} {name!r}.{guess} Choose from: {', '.join(choices)}."


class Options(BaseModel):
    """Values that a user typed: a mistake is a SettingsError that names the key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )
    _noun: ClassVar[str] = "setting"

    @model_validator(mode="wrap")
    @classmethod
    def _explain(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        try:
            return validate(values)
        except ValidationError as error:
            messages = []
            for fault in error.errors():
                key = ".".join(map(str, fault["loc"]))
                if fault["type"] == "extra_forbidden":
                    messages.append(unknown_name(cls._noun, key, cls.model_fields))
                else:
                    reason = fault["msg"].removeprefix("Value error, ")
                    messages.append(f"Bad {cls._noun} {key}={fault['input']!r:.80}: {reason}.")
            raise SettingsError(" ".join(messages)) from None


# Aliases let a recipe change a default and keep the range and the description.
Epochs = Annotated[int, Field(ge=1, description="Passes over the training split.")]
LearningRate = Annotated[float, Field(gt=0, description="AdamW's peak learning rate.")]
WeightDecay = Annotated[float, Field(ge=0, description="AdamW's decay, on matrices only.")]
GradientNorm = Annotated[float, Field(gt=0, description="Gradients are clipped to this norm.")]
Patience = Annotated[
    int, Field(ge=0, description="Stop after this many epochs with no better score; 0 never stops.")
]
Negatives = Annotated[
    int, Field(ge=0, description="Prompts for absent things that each training image is asked.")
]
Views = Annotated[
    int,
    Field(
        ge=1,
        le=16,
        description="Fixed views of each training image: itself, then flipped and cropped ones.",
    ),
]


class Params(Options):
    """The parameters of the training loop, which every recipe has."""

    _noun: ClassVar[str] = "parameter"
    # Tuned weights fit only a model built with the same values of these.
    structural: ClassVar[tuple[str, ...]] = ()

    checkpoint: str | None = Field(
        default=None,
        description="Start from a transformers folder, a hub id or an earlier coach run.",
    )
    num_epochs: Epochs = 20
    batch_size: int = Field(default=2, ge=1, description="Examples in one forward pass.")
    gradient_accumulation: int = Field(default=1, ge=1, description="Batches per optimiser step.")
    learning_rate: LearningRate = 1e-4
    warmup_fraction: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="Share of the steps that warm up; cosine decay follows.",
    )
    weight_decay: WeightDecay = 0.01
    max_grad_norm: GradientNorm = 1.0
    early_stop_patience: Patience = 0
    mixed_precision: bool = Field(
        default=True, description="On a GPU, train in bf16 (fp16 on cards without it)."
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds all that is random.")

    @field_validator("checkpoint", mode="before")
    @classmethod
    def _accept_a_path(cls, value: object) -> object:
        return str(value) if hasattr(value, "__fspath__") else value


class DetectorParams(Params):
    """The parameters that text-prompted detectors share."""

    lora_rank: int = Field(default=8, ge=1, le=1024, description="Rank of the LoRA adapters.")
    lora_alpha: float = Field(default=16, gt=0, description="Adapters are scaled by alpha / rank.")
    prompts: dict[str, str] = Field(
        default_factory=dict,
        description="A prompt to use in place of a class's name, such as `RBC: red blood cell`.",
    )
    negative_prompts: Negatives = 3
    views: Views = 1
    vertical_flips: bool = Field(
        default=True, description="Let views be upside down. Turn off where up matters."
    )
    horizontal_flips: bool = Field(
        default=True, description="Let views be mirrored. Turn off where left and right matter."
    )
