"""The model as it is before training, which the gate sets a tuned one against."""

import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from coach_pipeline.contract.events import Listener, Notice, ignore
from coach_pipeline.contract.job import Job
from coach_pipeline.home.weights import share
from coach_pipeline.locks import holding
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.training.base_weights import base_files, find_again
from coach_pipeline.training.context import cache_folder, training_device, weights_index
from coach_pipeline.training.run_folder import Run, work_key
from coach_pipeline.training.runners import JobRequest, find_program
from coach_runtime import files
from coach_runtime.models.devices import usable_cores
from coach_runtime.models.manifest import MAY_BE_LINKED
from coach_runtime.storage import altered_files, json_sha256
from coach_runtime.stored import Stored

_RECORD = "untuned.json"
_MAX_BYTES_AT_ONCE = 10**9  # Of base weights. An export takes about three times that in memory.


class UntunedExport(Stored):
    artifacts: dict[str, str]
    results: dict[str, Any]


def export_untuned(
    active: ActiveRun, like: Job, write_dataset: Callable[[Path], object]
) -> tuple[Path, UntunedExport]:
    """Export the untuned model into the cache, unless it is there, and return its folder."""
    recipe = active.recipe
    context = replace(active.context, container_name=None)  # The tuned model's may have the name.
    key: object = work_key(like)
    if recipe.untuned_params is not None:
        shape = [like.params.get(name) for name in (*recipe.untuned_params, "precisions")]
        trainer = like.trainer_key or like.image_digest
        key = [like.recipe, like.base and like.base.sha256, trainer, like.device, shape]
    place = Run(cache_folder(context) / "untuned" / json_sha256(key)[:16])
    # Another machine may be exporting this very model.
    with holding(place.folder / ".queue"), place.locked():
        kept = UntunedExport.read_or_none(place.folder / _RECORD)
        if not (kept and kept.artifacts) or altered_files(place.folder, kept.artifacts):
            active.emit(Notice(message="Exporting the untuned model."))
            job = like.model_copy(update={"untuned": True})
            request = export_request(replace(active, run=place, context=context), job)
            write_dataset(place.folder / files.DATASET)
            result = active.runner.run(request)
            kept = UntunedExport(artifacts=result.artifacts, results=result.results or {})
            if kept.results.get(MAY_BE_LINKED):
                share(place.folder, kept.artifacts, weights_index(context))
            kept.write(place.folder / _RECORD)
    return place.folder, kept


def export_untuned_like(
    active: ActiveRun, emit: Listener, stop: threading.Event | None = None
) -> tuple[Path, UntunedExport]:
    copy = partial(shutil.copyfile, active.path(files.DATASET))
    return export_untuned(replace(active, emit=emit, stop=stop), active.run.job(), copy)


@contextmanager
def exporting_untuned_meanwhile(active: ActiveRun) -> Iterator[None]:
    """Export the untuned model beside the block, which is free as tracing takes only one core.

    Any failure is left for evaluation to meet again, and report.
    """
    stop = threading.Event()
    base = active.run.job().base
    folder = Path(base.folder) if base and base.folder else None
    weights = base_files(folder) if folder and folder.is_dir() else []
    is_light = sum(path.stat().st_size for path in weights) < _MAX_BYTES_AT_ONCE
    with ThreadPoolExecutor(1) as pool:
        if active.compares and active.recipe.has_untuned and is_light and usable_cores() > 1:
            # In this thread's context, where a runner finds the Dagster step that it works for.
            pool.submit(copy_context().run, export_untuned_like, active, ignore, stop)
        try:
            yield
        except BaseException:
            stop.set()
            raise


def export_request(active: ActiveRun, trained: Job) -> JobRequest:
    """Return the request that exports a job's model, on this machine's device and trainer."""
    context = active.context
    device = training_device(context)
    program = find_program(active.recipe, context, device, active.emit)
    changes = {
        "steps": ["export"],
        "processes": 1,
        "cache_gb": context.cache_gb,
        "runner": program.runner,
        "image_digest": program.digest,
        "device": device.kind,
        "device_reason": device.reason,
        "base": find_again(trained.base, active.emit),
    }
    job = trained.model_copy(update=changes)
    return JobRequest(job, active.run, context, program, active.emit, active.stop)
