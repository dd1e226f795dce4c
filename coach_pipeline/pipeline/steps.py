"""The two things that the trainer does for a run: training and export."""

import shutil
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import atomically
from coach_pipeline.contract.errors import ModelError, SettingsError
from coach_pipeline.contract.events import Event, Notice, Warned
from coach_pipeline.contract.hashes import altered_files
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.manifest import Lineage, Manifest
from coach_pipeline.contract.params import differences
from coach_pipeline.contract.stored import Stored
from coach_pipeline.execution.context import RunContext, training_device
from coach_pipeline.execution.execute import execute
from coach_pipeline.execution.protocols import ChoosesPrecisions, Trainable
from coach_pipeline.execution.run_folder import (
    EXPORTED,
    SCORED,
    Run,
    TrainingRecord,
    describe_work,
    work_key,
)
from coach_pipeline.execution.runners import Runner, choose_runner
from coach_pipeline.pipeline.plan import Plan, find_again
from coach_pipeline.reporting.summary import Parity
from coach_pipeline.storage.locks import holding

_UNTUNED = "untuned.json"


class ParityError(ModelError):
    def __init__(self, parity: Parity) -> None:
        super().__init__(
            "The ONNX model disagrees with PyTorch, so it was removed: "
            f"{'; '.join(parity.faults)}. The trained weights are safe in {files.WEIGHTS}. Try "
            "device: cpu, and run `coach doctor` to check ONNX Runtime."
        )
        self.parity = parity


def train(plan: Plan, run: Run, stop: threading.Event | None = None) -> Iterator[Event]:
    """Train, go on from a checkpoint of the same work, or find that it is already done."""
    with run.locked():
        earlier = _earlier_job(run, plan.job)
        # Written again in any case, as the same images may now lie elsewhere.
        plan.dataset.write(run.folder / files.DATASET)
        if earlier and run.is_trained:
            moved = {"dataset_folders": plan.job.dataset_folders, "base": plan.job.base}
            earlier.model_copy(update=moved).write(run.folder / files.JOB)
            yield Notice(message=f"This work is already done: {run.folder} is finished.")
            return
        if earlier and work_key(earlier) != work_key(plan.job):
            yield Warned(
                message="This run began with another image or device, so it will not end exactly "
                "as an unbroken one would."
            )
        run.remove(files.TRAINING, *EXPORTED, *SCORED)
        if plan.initial_weights:
            with atomically(run.folder / files.INITIAL_WEIGHTS) as partial:
                shutil.copyfile(plan.initial_weights, partial)
        began = time.monotonic()
        outcome = yield from execute(plan.job, run, plan.runner, stop)
        TrainingRecord(
            job=plan.job,
            seconds=time.monotonic() - began,
            results=outcome.results or {},
            artifacts={n: h for n, h in outcome.artifacts.items() if n != files.CHECKPOINT},
        ).write(run.folder / files.TRAINING)


def _earlier_job(run: Run, job: Job) -> Job | None:
    """The job whose work the folder holds, if it holds any. Other work is never overwritten."""
    kept = (files.WEIGHTS, files.CHECKPOINT, files.PREVIOUS_CHECKPOINT, *EXPORTED, *SCORED)
    if not (held := [name for name in kept if run.has(name)]):
        run.remove(files.CONTROL)
        return None
    unlike = [f"it has no {files.JOB}"]
    if run.has(files.JOB):
        earlier = run.job()
        if not (unlike := differences(describe_work(earlier), describe_work(job))):
            return earlier
    raise SettingsError(
        f"{run.folder} already holds {held[0]} from other work: {'; '.join(unlike)}. "
        "Undo that to go on with it, or start a new run in another folder."
    )


def export(
    recipe: Trainable, run: Run, context: RunContext, stop: threading.Event | None = None
) -> Generator[Event, None, Manifest]:
    """Export to ONNX and compare that with PyTorch. Only then is the manifest written."""
    with run.locked():
        if run.has(files.MANIFEST):
            manifest = Manifest.read(run.folder / files.MANIFEST)
            if not altered_files(run.folder, manifest.hashes):
                return manifest
        record = run.record()
        if altered := altered_files(run.folder, record.artifacts):
            raise ModelError(f"{run.folder / altered[0]} is missing or damaged. Train again.")
        trained = run.job()
        job, runner = yield from _export_job(recipe, trained, context)
        run.remove(*EXPORTED, *SCORED)
        try:
            outcome = yield from execute(job, run, runner, stop)
            manifest = Manifest(
                **(outcome.results or {}),
                recipe=recipe.name,
                hashes=outcome.artifacts,
                parity={},
                lineage=lineage_of(record.job, record.results.get("changes", [])),
            )
            yield Notice(message="Checking the ONNX model against PyTorch.")
            parity = recipe.check_parity(run.folder, manifest.model_dump(), context.device)
            if parity.faults:
                raise ParityError(parity)
            manifest.parity = parity.measured
            if isinstance(recipe, ChoosesPrecisions):
                manifest = yield from recipe.choose_precisions(run.folder, manifest, context.device)
            manifest.write(run.folder / files.MANIFEST)
        except BaseException:
            run.remove(*EXPORTED)
            raise
        finally:
            trained.write(run.folder / files.JOB)  # job.json says which work the folder holds.
        return manifest


class UntunedExport(Stored):
    artifacts: dict[str, str]
    results: dict[str, Any]


def export_untuned(
    recipe: Trainable,
    like: Job,
    write_dataset: Callable[[Path], object],
    place: Run,
    context: RunContext,
) -> Generator[Event, None, UntunedExport]:
    """Put the model as it is before training in `place`, once."""
    # Another machine may be exporting this very model.
    with holding(place.folder / ".queue"), place.locked():
        with suppress(ModelError):
            kept = UntunedExport.read(place.folder / _UNTUNED)
            if not altered_files(place.folder, kept.artifacts):
                return kept
        yield Notice(message="Exporting the untuned model.")
        job, runner = yield from _export_job(recipe, like, context)
        write_dataset(place.folder / files.DATASET)
        outcome = yield from execute(job.model_copy(update={"untuned": True}), place, runner)
        exported = UntunedExport(artifacts=outcome.artifacts, results=outcome.results or {})
        exported.write(place.folder / _UNTUNED)
        return exported


def _export_job(
    recipe: Trainable, trained: Job, context: RunContext
) -> Generator[Event, None, tuple[Job, Runner]]:
    device = training_device(context)
    runner = yield from choose_runner(recipe, context, device)
    changes = {
        "steps": ["export"],
        "processes": 1,
        "cache_gb": context.cache_gb,
        "runner": runner.name,
        "image_digest": runner.digest,
        "device": device.kind,
        "device_reason": device.reason,
        "base": (yield from find_again(trained.base)),
    }
    return trained.model_copy(update=changes), runner


def lineage_of(job: Job, changes: list[dict[str, Any]]) -> Lineage:
    weights = job.base.model_dump(exclude={"folder"}) if job.base else {}
    if job.initial_sha256:
        weights["initial_sha256"] = job.initial_sha256
    return Lineage(
        dataset_fingerprint=job.dataset_fingerprint,
        runner=job.runner,
        image_digest=job.image_digest,
        device=job.device,
        base_weights=weights,
        params=job.params,
        seed=job.params["seed"],
        processes=job.processes,
        changes=changes,
    )
