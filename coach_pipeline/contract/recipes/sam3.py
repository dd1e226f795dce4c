"""The parameters of the `sam3` recipe."""

from enum import StrEnum
from typing import ClassVar, Self

from pydantic import Field, model_validator

from coach_pipeline.contract.params import GradientNorm, WeightDecay
from coach_pipeline.contract.recipes.detector import DetectorParams
from coach_runtime.errors import SettingsError


class LoraPreset(StrEnum):
    """Which layers get adapters. Each includes the one before; none changes the text encoder."""

    MINIMAL = "minimal"  # The DETR decoder's q, k and v.
    LIGHT = "light"  # All attention in the DETR encoder, the DETR decoder and the mask decoder.
    STANDARD = "standard"  # Also the vision encoder's attention, so it runs at every step.
    FULL = "full"  # Also their MLPs, and the box, presence, score and mask heads.

    @property
    def adapts_vision(self) -> bool:
        return self in (LoraPreset.STANDARD, LoraPreset.FULL)

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        return cls.__members__.get(str(value).upper())


class Sam3Params(DetectorParams):
    structural: ClassVar[tuple[str, ...]] = ("lora_rank", "lora_alpha", "lora_preset")
    # The architecture's own, for the dataset check.
    image_size: ClassVar[int] = 1008
    max_objects: ClassVar[int] = 200

    # Meta's values for fine-tuning.
    weight_decay: WeightDecay = 0.1
    max_grad_norm: GradientNorm = 0.1
    lora_preset: LoraPreset = Field(
        default=LoraPreset.LIGHT,
        description="Which layers get adapters: `minimal`, `light`, `standard` or `full`.",
    )
    gradient_checkpointing: bool = Field(
        default=True, description="Recompute layers in the backward pass, to save memory."
    )

    @model_validator(mode="after")
    def _require_frozen_layers_for_int8(self) -> Self:
        if self.int8_features and self.lora_preset.adapts_vision:
            raise SettingsError(
                f"lora_preset={self.lora_preset} trains the vision encoder, so int8_features has "
                "no frozen layers to run. Set it to false, or choose minimal or light."
            )
        return self
