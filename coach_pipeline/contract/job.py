"""The trainer's orders."""

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from coach_pipeline.contract.migrations import upgrade_job
from coach_runtime import files
from coach_runtime.stored import Stored

CACHE_GB = 20.0

JobStep = Literal["train", "export"]


class BaseWeights(BaseModel):
    source: str
    revision: str | None = None  # The hub's commit.
    sha256: str
    folder: str | None = None  # On the host. None for weights that are baked into the image.
    # The first release hashed the licence too, and its runs still name these weights so.
    sha256_with_licence: str | None = Field(default=None, exclude=True)

    def are(self, stored: "BaseWeights | None") -> bool:
        return stored is not None and stored.sha256 in (self.sha256, self.sha256_with_licence)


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
    revision: int | None = None  # The recipe's. Jobs from before revisions have none.
    trainer_key: str | None = None  # Changes with the revision, and with the trainer's libraries.
    # In a run of `compact` that began before revisions, `image_size` is the input's longer side.
    size_is_longer_side: bool = False
    dataset_sha256: str | None = None  # Of dataset.json.
    dataset_fingerprint: str
    dataset_folders: list[str]  # The host folders that hold the dataset's files.

    @property
    def file_name(self) -> str:
        return files.JOB if "train" in self.steps else files.EXPORT_JOB

    @property
    def has_loop(self) -> bool:
        """Whether it trains in steps, and is not fitted in one go."""
        return "num_epochs" in self.params

    @property
    def params_in_effect(self) -> dict[str, Any]:
        """The parameters, with the fewer epochs that a warm start may take."""
        epochs = self.initial_sha256 and self.params.get("warm_epochs")
        return self.params | ({"num_epochs": epochs} if epochs else {})

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, values: Any) -> Any:
        return upgrade_job(values) if isinstance(values, dict) else values
