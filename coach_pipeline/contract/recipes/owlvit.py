"""The parameters of the `owlvit` recipe."""

import json
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from coach_pipeline.contract.migrations import OWLVIT_WITHOUT_PRESET
from coach_pipeline.contract.params import LearningRate, Patience
from coach_pipeline.contract.recipes.detector import IMAGE_SIZE, DetectorParams, Negatives

MAX_PER_PROMPT = 300  # With a refiner. Non-maximum suppression takes the square of this.

# Chosen on the validation splits of two datasets, where adapters never repaid their time.
_SHARED = {"lora_layers": 0, "int8_features": True, "warm_epochs": 2}
PRESETS: dict[str, dict[str, Any]] = {
    "fast": _SHARED | {"image_size": 256, "views": 1, "num_epochs": 3, "refiner_crops": 64},
    "balanced": _SHARED | {"image_size": 384, "views": 2, "num_epochs": 10, "refiner_crops": 32},
    "best": _SHARED | {"image_size": 576, "views": 1, "num_epochs": 8, "refiner_crops": 64},
}


class OwlVitParams(DetectorParams):
    """The preset's values take the place of the defaults below."""

    structural: ClassVar[tuple[str, ...]] = ("lora_rank", "lora_alpha", "lora_layers")
    added: ClassVar[tuple[str, ...]] = (*DetectorParams.added, "preset", "refiner_crops")

    preset: Literal["fast", "balanced", "best"] = Field(
        default="balanced",
        description="`fast`, `balanced` or `best`: the defaults of the parameters that cost time.",
    )
    learning_rate: LearningRate = 4e-4
    early_stop_patience: Patience = 5
    negative_prompts: Negatives = 10
    image_size: int = Field(default=384, ge=64, le=2048, multiple_of=32, description=IMAGE_SIZE)
    lora_layers: int = Field(
        default=2, ge=0, description="Top vision layers that get adapters; the rest run only once."
    )
    refiner_crops: int = Field(
        default=0,
        ge=0,
        le=1024,
        description="Crops of each image that the box refiner learns from in a step; 0 omits it.",
    )

    @field_validator("preset", mode="before")
    @classmethod
    def _refuse_null(cls, preset: object) -> object:
        if preset is None:
            values = json.dumps(OWLVIT_WITHOUT_PRESET).replace('"', "")
            raise ValueError(f"give fast, balanced or best. In place of null, set {values}")
        return preset

    @model_validator(mode="after")
    def _apply_the_preset(self) -> Self:
        """Fill in its values, but leave them unset, so a later layer of settings replaces them."""
        kept = set(self.model_fields_set)
        if kept & {"num_epochs", "checkpoint"}:
            kept.add("warm_epochs")
        if kept & {"lora_rank", "lora_alpha"}:  # Whoever sets them wants adapters.
            kept.add("lora_layers")
        self.__dict__.update({k: v for k, v in PRESETS[self.preset].items() if k not in kept})
        return self

    @property
    def max_objects(self) -> int:
        patches = (self.image_size // 32) ** 2  # Each gives one box.
        return min(patches, MAX_PER_PROMPT) if self.refiner_crops else patches

    @classmethod
    def of_job(cls, values: dict[str, Any]) -> Self:
        return cls.model_validate(values if "preset" in values else OWLVIT_WITHOUT_PRESET | values)
