"""A run folder, as the host sees it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from coach_pipeline.contract.events import Event, parse_event
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.params import essential
from coach_pipeline.locks import is_held, try_lock
from coach_pipeline.training import migrations
from coach_runtime import files
from coach_runtime.errors import DamagedFile, Interrupted, ModelError, SetupError
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import (
    PARTIAL_SUFFIX,
    altered_files,
    json_sha256,
    read_versioned,
    remove,
    write_json,
)
from coach_runtime.stored import Stored

# Each stage's files. The manifest comes first: without it, the rest does not look like a model.
TRAINED = (
    *(files.WEIGHTS, files.CHECKPOINT, files.PREVIOUS_CHECKPOINT),
    *(files.CROSS_VALIDATION, files.TRAINING, files.CURVES),
)
EXPORTED = (
    files.MANIFEST,
    *files.GRAPHS.values(),
    files.ONNX_DATA,
    files.TOKENIZER,
    files.REFERENCE,
    files.PROFILE,
)
SCORED = (
    *(files.GATE, files.REPORT, files.EVALUATION, files.EVALUATION_PAGE, files.METRICS),
    *(files.SUSPECTS, files.THRESHOLD_CURVES, files.TEST_PREDICTIONS, files.UNRELATED),
    *(files.SPEED, files.PREDICTIONS, files.PREVIEWS),
)
_LOCK = ".lock"
_METRICS_VERSION = 1
_Cell = bool | int | float | str | None
_METRICS = TypeAdapter(dict[str, _Cell | list[dict[str, _Cell]]])


class TrainingRecord(Stored):
    """`training.json`, written only when training has finished."""

    job: Job
    seconds: float
    results: dict[str, Any]
    artifacts: dict[str, str]


def describe_work(job: Job) -> dict[str, Any]:
    """Return all that must stay the same for a job to go on from another's checkpoint."""
    return {
        "model": job.recipe,
        "the dataset": job.dataset_fingerprint,
        "the base model": json_sha256([job.base and job.base.sha256, job.initial_sha256]),
        **essential(job.params),
    }


def work_key(job: Job) -> str:
    """Return a key that is equal for two jobs that would train the same model."""
    trainer = job.trainer_key or job.image_digest
    return json_sha256([describe_work(job), trainer, job.device, job.size_is_longer_side])


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def is_trained(self) -> bool:
        return self.has(files.TRAINING) and not altered_files(self.folder, self.record().artifacts)

    @property
    def is_stopped(self) -> bool:
        """Whether training began here and has not finished."""
        return self.has(files.JOB) and not self.has(files.TRAINING)

    @property
    def was_steered(self) -> bool:
        """Whether it finished after a live command stopped or changed it."""
        return self.has(files.TRAINING) and bool(self.record().results.get("changes"))

    @property
    def is_at_work(self) -> bool:
        return is_held(self.folder / _LOCK)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def job(self) -> Job:
        return migrations.training_job(Job.read(self.folder / files.JOB), lambda: self.record().job)

    def record(self) -> TrainingRecord:
        if not self.has(files.TRAINING):
            raise ModelError(f"Training has not finished in {self.folder}. Train it first.")
        return TrainingRecord.read(self.folder / files.TRAINING)

    def manifest(self) -> Manifest | None:
        return Manifest.read_or_none(self.folder)

    def metrics(self) -> dict[str, Any]:
        """Return the scores, which are empty until it has been evaluated."""
        path = self.folder / files.METRICS
        if not path.exists():
            return {}
        try:
            metrics = _METRICS.validate_python(read_versioned(path, _METRICS_VERSION))
        except ValidationError as error:
            raise DamagedFile(path, "it holds something other than scores") from error
        return {k: v for k, v in metrics.items() if k not in ("format_version", "split")}

    def write_metrics(self, metrics: dict[str, Any]) -> None:
        content = {"format_version": _METRICS_VERSION, "split": "valid", **metrics}
        write_json(self.folder / files.METRICS, content, indent=1)

    def events(self) -> Iterator[Event]:
        if self.has(files.EVENTS):
            with (self.folder / files.EVENTS).open(encoding="utf-8", errors="replace") as lines:
                yield from map(parse_event, lines)

    def remove(self, *names: str) -> None:
        """Remove the named files, and any that were left half written."""
        partial = self.folder.glob(f".*{PARTIAL_SUFFIX}")
        for path in (*(self.folder / name for name in names), *partial):
            remove(path)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / _LOCK).open("a")
        except OSError as error:
            raise SetupError(
                f"Cannot write to {self.folder}: {error.strerror}. Choose another folder."
            ) from error
        with lock:
            deadline = time.monotonic() + 0.5  # `is_at_work` holds it for an instant.
            while not try_lock(lock):
                if time.monotonic() > deadline:
                    raise Interrupted(
                        f"Another run is at work in {self.folder}. Wait for it, or stop it."
                    )
                time.sleep(0.05)
            yield
