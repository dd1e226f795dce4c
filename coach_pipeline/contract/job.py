"""The trainer's orders, and the names of the files in a run folder."""

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from coach_pipeline.contract.files import Stored

JOB = "job.json"
DATASET = "dataset.json"
EVENTS = "events.jsonl"
INITIAL_WEIGHTS = "initial.pt"
CHECKPOINT = "checkpoint.pt"
PREVIOUS_CHECKPOINT = "checkpoint.previous.pt"
CONTROL = "control.jsonl"
WEIGHTS = "model.pt"
SAFETENSORS = "model.safetensors"
TRAINING = "training.json"
ONNX = "model.onnx"
ONNX_DATA = "model.onnx_data"
VARIANTS = {"int8": "model.int8.onnx", "fp16": "model.fp16.onnx"}
TOKENIZER = "tokenizer.json"
BASE_LICENCE = "BASE_MODEL_LICENSE"
REFERENCE = "reference.json"
MANIFEST = "model.json"
PREDICTIONS = "predictions.json"
PREVIEWS = "previews"
CURVES = "curves.svg"
METRICS = "metrics.json"
REPORT = "report.html"
TEST_PREDICTIONS = "test_predictions.json"
UNRELATED = "unrelated.json"
SPEED = "speed.json"
SUSPECTS = "suspects.csv"
THRESHOLD_CURVES = "thresholds.svg"
VERDICT = "gate.json"

CACHE_GB = 20.0

JobStep = Literal["train", "export"]


class BaseWeights(BaseModel):
    source: str
    sha256: str
    folder: str | None = None  # On the host. None for weights that are baked into the image.


class Job(Stored):
    recipe: str
    trainer: str  # "module:attribute" of the recipe's trainer half.
    steps: list[JobStep]
    params: dict[str, Any]
    live: dict[str, tuple[float, float]] = Field(default_factory=dict)  # See Params.live.
    processes: int = 1
    cache_gb: float = CACHE_GB
    device: Literal["cuda", "cpu"]
    device_reason: str
    runner: str
    image_digest: str  # For the local runner, a hash of the trainer's source and libraries.
    base: BaseWeights | None
    initial_sha256: str | None = None  # Of an earlier run's tuned weights, applied on top.
    untuned: bool = False  # Export the model as it is before training, for the gate to beat.
    dataset_fingerprint: str
    dataset_folders: list[str]  # The host folders that hold the dataset's files.

    @model_validator(mode="before")
    @classmethod
    def _accept_initial_weights_under_base(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(base := values.get("base"), dict):
            return {"initial_sha256": base.get("initial_sha256"), **values}
        return values
