"""The parameters of the `owlvit` recipe."""

from typing import ClassVar

from pydantic import Field

from coach_pipeline.contract.params import (
    DetectorParams,
    Epochs,
    LearningRate,
    Negatives,
    Patience,
    Views,
)


class OwlVitParams(DetectorParams):
    structural: ClassVar[tuple[str, ...]] = ("lora_rank", "lora_alpha", "lora_layers")

    num_epochs: Epochs = 10
    learning_rate: LearningRate = 4e-4
    early_stop_patience: Patience = 5
    negative_prompts: Negatives = 10
    views: Views = 4
    image_size: int = Field(
        default=384,
        ge=64,
        le=2048,
        multiple_of=32,
        description="Images are stretched to this square. Raise it for small objects.",
    )
    lora_layers: int = Field(
        default=2, ge=0, description="Top vision layers that get adapters; the rest run only once."
    )
