"""`model.json`: all that is needed, beside the ONNX files and the tokenizer, to run a model."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from coach_pipeline.contract.files import BASE_LICENCE
from coach_pipeline.contract.stored import Stored
from coach_pipeline.vision.images import Preprocessing
from coach_pipeline.vision.tiling import Tiling


class Lineage(BaseModel):
    dataset_fingerprint: str
    runner: str
    image_digest: str
    device: str
    base_weights: dict[str, str]
    params: dict[str, Any]
    seed: int
    processes: int = 1
    changes: list[dict[str, Any]] = Field(default_factory=list)  # Live commands, with their steps.


class Manifest(Stored):
    """The fields that every recipe has. A recipe adds its own beside them."""

    model_config = ConfigDict(extra="allow")

    format_version: int = 2  # Version 1 had neither tiling nor precisions.
    recipe: str
    hashes: dict[str, str]
    parity: dict[str, float]
    lineage: Lineage

    @property
    def runtime_hashes(self) -> dict[str, str]:
        """Of the files that the model runs from."""
        return {name: sha256 for name, sha256 in self.hashes.items() if name != BASE_LICENCE}


class ModelClass(BaseModel):
    id: int | str
    name: str
    prompt: str


class PrecisionChoice(BaseModel):
    chosen: str
    scores: dict[str, dict[str, float | None]]  # Each precision's, on the validation split.


class DetectorDescription(BaseModel):
    """What a text-prompted detector adds to its manifest."""

    classes: list[ModelClass]
    preprocessing: Preprocessing
    thresholds: dict[str, float]
    masks: bool
    batch_size: int  # Images per call on the CPU that keep memory modest.
    tiling: Tiling | None = None
    precisions: dict[str, PrecisionChoice] = Field(default_factory=dict)  # By provider.
