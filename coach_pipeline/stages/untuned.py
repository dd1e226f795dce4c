"""The model as it is before training, which the gate sets a tuned one against."""

import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from coach_pipeline.contract.events import Listener, Notice, ignore
from coach_pipeline.contract.job import Job
from coach_pipeline.home.weights import share
from coach_pipeline.locks import holding
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.training.base_weights import base_files, find_again
from coach_pipeline.training.context import RunContext, cache_folder, training_device, weights_index
from coach_pipeline.training.execute import execute
from coach_pipeline.training.run_folder import Run, work_key
from coach_pipeline.training.runners import Runner, choose_runner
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
    recipe: AnyRecipe,
    like: Job,
    write_dataset: Callable[[Path], object],
    context: RunContext,
    emit: Listener,
    stop: threading.Event | None = None,
) -> tuple[Path, UntunedExport]:
    """Into the cache, unless it is there."""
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
            emit(Notice(message="Exporting the untuned model."))
            job, runner = export_job(recipe, like, replace(context, container_name=None), emit)
            write_dataset(place.folder / files.DATASET)
            result = execute(job.model_copy(update={"untuned": True}), place, runner, emit, stop)
            kept = UntunedExport(artifacts=result.artifacts, results=result.results or {})
            if kept.results.get(MAY_BE_LINKED):
                share(place.folder, kept.artifacts, weights_index(context))
            kept.write(place.folder / _RECORD)
    return place.folder, kept


def export_untuned_like(
    active: ActiveRun, emit: Listener, stop: threading.Event | None = None
) -> tuple[Path, UntunedExport]:
    copy = partial(shutil.copyfile, active.path(files.DATASET))
    return export_untuned(active.recipe, active.run.job(), copy, active.context, emit, stop)


@contextmanager
def exporting_untuned_meanwhile(active: ActiveRun) -> Iterator[None]:
    """Tracing takes one core, so two exports side by side take as long as one.

    Any failure is left for evaluation to meet again, and report.
    """
    base, stop = active.run.job().base, threading.Event()
    weights = (
        base_files(Path(base.folder)) if base and base.folder and Path(base.folder).is_dir() else []
    )
    is_light = sum(path.stat().st_size for path in weights) < _MAX_BYTES_AT_ONCE
    with ThreadPoolExecutor(1) as pool:
        if active.compares and active.recipe.has_untuned and is_light and usable_cores() > 1:
            pool.submit(export_untuned_like, active, ignore, stop)
        try:
            yield
        except BaseException:
            stop.set()
            raise


def export_job(
    recipe: AnyRecipe, trained: Job, context: RunContext, emit: Listener
) -> tuple[Job, Runner]:
    device = training_device(context)
    runner = choose_runner(recipe, context, device, emit)
    changes = {
        "steps": ["export"],
        "processes": 1,
        "cache_gb": context.cache_gb,
        "runner": runner.name,
        "image_digest": runner.digest,
        "device": device.kind,
        "device_reason": device.reason,
        "base": find_again(trained.base, emit),
    }
    return trained.model_copy(update=changes), runner
