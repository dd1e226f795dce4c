"""Training parameters, declared once for the Launchpad, coach.yaml, --set and the docs."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    field_validator,
    model_validator,
)

from coach_runtime.errors import SettingsError, unknown_name

LiveRanges = Mapping[str, tuple[float, float]]

# These change how a run is watched and carried out, or name weights that are known by their hash.
_INESSENTIAL = ("checkpoint", "log_interval", "checkpoint_seconds", "capture")


def essential(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the parameters that decide what is learnt."""
    return {name: value for name, value in params.items() if name not in _INESSENTIAL}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Describe each difference. A name that only one has is from another release, and is none."""
    return [
        f"{name} has changed"  # Its value is a hash.
        if name.startswith("the ") and isinstance(new[name], str)
        else f"{name} was {old[name]} and is now {new[name]}"
        for name in old
        if name in new and old[name] != new[name]
    ]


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

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_truth_as_a_number(cls, value: object, validate: Callable[[object], Any]) -> Any:
        checked = validate(value)
        if isinstance(value, bool) and not isinstance(checked, bool):
            raise ValueError("give a number, not true or false")
        return checked


# Aliases let a recipe change a default and keep the range and the description.
Epochs = Annotated[int, Field(ge=1, description="Passes over the training split.")]
BatchSize = Annotated[int, Field(ge=1, description="Examples in one forward pass.")]
Accumulation = Annotated[
    int, Field(ge=1, description="Batches per optimiser step, however many processes share them.")
]
Optimizer = Annotated[
    Literal["adamw", "adam", "sgd", "muon"], Field(description="`adamw`, `adam`, `sgd` or `muon`.")
]
LearningRate = Annotated[float, Field(gt=0, description="The peak learning rate.")]
WeightDecay = Annotated[float, Field(ge=0, description="Weight decay, on matrices only.")]
GradientNorm = Annotated[
    float | None, Field(gt=0, description="Gradients are clipped to this norm; null never clips.")
]
AverageDecay = Annotated[
    float | None,
    Field(gt=0, lt=1, description="Validate and keep an average of the weights, with this decay."),
]
LogInterval = Annotated[int, Field(ge=0, description="Steps between `step` events; 0 sends none.")]
Patience = Annotated[
    int, Field(ge=0, description="Stop after this many epochs with no better score; 0 never stops.")
]


class BaseParams(Options):
    """The parameters that every recipe has."""

    _noun: ClassVar[str] = "parameter"
    # Tuned weights fit only a model built with the same values of these.
    structural: ClassVar[tuple[str, ...]] = ()
    # The recipe's first release lacks these, and so do its stored jobs.
    added: ClassVar[tuple[str, ...]] = ()
    # These may be set while training runs, within their ranges.
    live: ClassVar[LiveRanges] = {}

    checkpoint: str | None = Field(
        default=None,
        description="Start from a transformers folder, a hub's `ID[@COMMIT]` or an earlier run.",
    )
    seed: int = Field(default=0, ge=0, lt=2**32, description="Seeds all that is random.")

    @field_validator("checkpoint", mode="before")
    @classmethod
    def _accept_a_path(cls, value: object) -> object:
        return str(value) if hasattr(value, "__fspath__") else value

    @classmethod
    def of_job(cls, values: dict[str, Any]) -> Self:
        """Read a job's values. Any of `added` that they lack gets the value that does nothing."""
        return cls.model_validate(values)


class Params(BaseParams):
    """The parameters of the training loop."""

    live: ClassVar[LiveRanges] = {
        "learning_rate": (1e-12, 10),
        "weight_decay": (0, 10),
        "max_grad_norm": (1e-6, 1e6),
        "early_stop_patience": (0, 1e6),
        "log_interval": (0, 1e6),
    }

    num_epochs: Epochs = 20
    batch_size: BatchSize = 2
    gradient_accumulation: Accumulation = 1
    optimizer: Optimizer = "adamw"
    momentum: float = Field(default=0.9, ge=0, lt=1, description="SGD's momentum, or Adam's beta1.")
    nesterov: bool = Field(default=False, description="Give SGD Nesterov's momentum.")
    beta2: float = Field(default=0.999, ge=0, lt=1, description="Adam's beta2.")
    epsilon: float = Field(default=1e-8, gt=0, description="Adam's epsilon.")
    learning_rate: LearningRate = 1e-4
    warmup_fraction: float = Field(
        default=0.05, ge=0, le=1, description="Share of the steps over which the rate rises."
    )
    schedule: Literal["cosine", "linear", "constant"] = Field(
        default="cosine", description="The rate after that: `cosine`, `linear` or `constant`."
    )
    weight_decay: WeightDecay = 0.01
    max_grad_norm: GradientNorm = 1.0
    moving_average: AverageDecay = None
    early_stop_patience: Patience = 0
    mixed_precision: bool = Field(
        default=True, description="Train in bf16 where the device has it (fp16 on older GPUs)."
    )
    capture: bool = Field(
        default=False, description="Compile the step with `torch.compile` (CUDA graphs on a GPU)."
    )
    log_interval: LogInterval = 1
    checkpoint_seconds: float = Field(
        default=300, ge=0, description="Seconds between checkpoints within an epoch."
    )
