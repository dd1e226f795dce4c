"""A run folder, as the host sees it."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import PARTIAL_SUFFIX
from coach_pipeline.contract.errors import Interrupted, ModelError, SetupError
from coach_pipeline.contract.events import Event, parse_event
from coach_pipeline.contract.hashes import altered_files, json_sha256
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.params import essential
from coach_pipeline.contract.stored import Stored
from coach_pipeline.storage.locks import is_held, try_lock

# The manifest comes first: without it, what is left does not look like a model.
EXPORTED = (
    files.MANIFEST,
    files.ONNX,
    files.ONNX_DATA,
    files.TOKENIZER,
    files.REFERENCE,
    *files.VARIANTS.values(),
)
SCORED = (
    *(files.VERDICT, files.METRICS, files.REPORT, files.SUSPECTS, files.THRESHOLD_CURVES),
    *(files.PREDICTIONS, files.TEST_PREDICTIONS, files.UNRELATED, files.SPEED, files.PREVIEWS),
)
_LOCK = ".lock"


class TrainingRecord(Stored):
    """`training.json`, written only when training has finished."""

    job: Job
    seconds: float
    results: dict[str, Any]
    artifacts: dict[str, str]


def describe_work(job: Job) -> dict[str, Any]:
    """All that must stay the same for a job to go on from another's checkpoint."""
    return {
        "model": job.recipe,
        "the dataset": job.dataset_fingerprint,
        "the base model": json_sha256([job.base and job.base.sha256, job.initial_sha256]),
        "processes": job.processes,
        **essential(job.params),
    }


def work_key(job: Job) -> str:
    """Equal for two jobs that would train the same model."""
    return json_sha256([describe_work(job), job.image_digest, job.device])


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def is_trained(self) -> bool:
        return self.has(files.TRAINING) and not altered_files(self.folder, self.record().artifacts)

    @property
    def was_steered(self) -> bool:
        """Finished, and stopped or changed on the way, so not what its job alone would give."""
        return self.has(files.TRAINING) and bool(self.record().results.get("changes"))

    @property
    def is_at_work(self) -> bool:
        return is_held(self.folder / _LOCK)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def job(self) -> Job:
        return Job.read(self.folder / files.JOB)

    def record(self) -> TrainingRecord:
        if not self.has(files.TRAINING):
            raise ModelError(f"Training has not finished in {self.folder}. Train it first.")
        return TrainingRecord.read(self.folder / files.TRAINING)

    def require_predictions(self) -> None:
        if not self.has(files.PREDICTIONS):
            raise ModelError(
                f"{self.folder} has no predictions. Materialise validation_predictions first."
            )

    def events(self) -> Iterator[Event]:
        with (self.folder / files.EVENTS).open(encoding="utf-8", errors="replace") as lines:
            yield from map(parse_event, lines)

    def remove(self, *names: str) -> None:
        partial = self.folder.glob(f".*{PARTIAL_SUFFIX}")
        for path in (*(self.folder / name for name in names), *partial):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = (self.folder / _LOCK).open("w")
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
