"""Works out a job: the device, the weights and the runner."""

import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import ModelError, SettingsError
from coach_pipeline.contract.events import Event, Notice, Warned
from coach_pipeline.contract.hashes import file_sha256
from coach_pipeline.contract.job import BaseWeights, Job
from coach_pipeline.contract.params import Params
from coach_pipeline.execution import base_weights
from coach_pipeline.execution.context import RunContext, training_device
from coach_pipeline.execution.protocols import Dataset, Trainable
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.execution.runners import Runner, choose_runner
from coach_pipeline.runtime.devices import Device, find_gpus

_MAX_MOUNTS = 32


@dataclass(frozen=True)
class Plan:
    job: Job
    runner: Runner
    dataset: Dataset
    initial_weights: Path | None

    def starting_from(self, weights: Path | None, sha256: str | None) -> Self:
        """With no path, the weights are in the run's folder already."""
        job = self.job.model_copy(update={"initial_sha256": sha256})
        return replace(self, job=job, initial_weights=weights)


def make_plan(
    recipe: Trainable, dataset: Dataset, context: RunContext, params: Params
) -> Generator[Event, None, Plan]:
    """Fetches weights and builds the image if need be. Quick mistakes are found first."""
    if not isinstance(params, recipe.params_type):
        raise SettingsError(
            f"{recipe.name} takes {recipe.params_type.__name__}, not {type(params).__name__}."
        )
    device = training_device(context)
    base, initial = None, None
    if earlier := _earlier_run(params.checkpoint):
        params = _shaped_like(earlier.job(), params)
        base = yield from find_again(_fitting_job(earlier, recipe.name, params).base)
        initial = earlier.folder / files.WEIGHTS
    elif source := params.checkpoint or (None if context.image else recipe.base_model):
        base = yield from base_weights.resolve(source)
    runner = yield from choose_runner(recipe, context, device)
    if base is None and recipe.base_model:  # A pinned image may have the weights inside.
        base = runner.baked_base or (yield from base_weights.resolve(recipe.base_model))
    job = Job(
        recipe=recipe.name,
        trainer=recipe.image.entry_point,
        steps=["train"],
        params=_stated(params, runner, Run(Path(context.run_dir))),
        cache_gb=context.cache_gb,
        live=dict(params.live),
        processes=_processes(context, device, runner),
        device=device.kind,
        device_reason=device.reason,
        runner=runner.name,
        image_digest=runner.digest,
        base=base,
        initial_sha256=file_sha256(initial) if initial else None,
        dataset_fingerprint=dataset.fingerprint,
        dataset_folders=_folders_holding(dataset.files()),
    )
    return Plan(job, runner, dataset, initial)


def warm_start(plan: Plan, current: Run, params: Params) -> Generator[Event, None, Plan]:
    """Start from the current model's weights, or say why that cannot be."""
    try:
        theirs, ours = _fitting_job(current, plan.job.recipe, params).base, plan.job.base
        if (theirs and theirs.sha256) != (ours and ours.sha256):
            raise ModelError(f"{current.folder} was tuned from other base weights.")
    except (ModelError, SettingsError) as error:
        yield Warned(message=f"This run starts from the base, not the current model. {error}")
        return plan
    yield Notice(message=f"Starting from the current model, version {current.folder.name}.")
    tuned = current.folder / files.WEIGHTS
    return plan.starting_from(tuned, file_sha256(tuned))


def _stated(params: Params, runner: Runner, run: Run) -> dict[str, Any]:
    """An image or a run of the first release gets the defaults and the names of that release."""
    added = set(params.added)
    is_early = runner.is_first_release or (run.has(files.JOB) and not added & set(run.job().params))
    if is_early and added and not added & params.model_fields_set:
        given = params.model_dump(exclude_unset=True)
        return params.of_job(given).model_dump(mode="json", exclude=added)
    return params.model_dump(mode="json")


def _shaped_like(earlier: Job, params: Params) -> Params:
    """What the user left open is as the weights to start from need it."""
    theirs = {name: earlier.params[name] for name in params.structural if name in earlier.params}
    return params.model_validate(theirs | params.model_dump(exclude_unset=True))


def _processes(context: RunContext, device: Device, runner: Runner) -> int:
    if device.kind == "cpu":
        return context.processes or 1
    chosen = context.gpus
    if chosen == "all":  # A local process inherits this variable, and a container does not.
        chosen = os.environ.get("CUDA_VISIBLE_DEVICES") if runner.name == "local" else None
    gpus = len(chosen.split(",") if chosen else find_gpus())
    if context.processes and context.processes > gpus:
        raise SettingsError(
            f"processes is {context.processes}, but training can see {gpus} GPU(s). Lower it."
        )
    return context.processes or gpus


def _earlier_run(checkpoint: str | None) -> Run | None:
    if not checkpoint:
        return None
    path = Path(checkpoint).expanduser()
    is_part = path.name in (files.WEIGHTS, files.SAFETENSORS, files.CHECKPOINT)
    folder = (path.parent if is_part else path).resolve()  # `current` may move on.
    return Run(folder) if (folder / files.JOB).is_file() else None


def _fitting_job(earlier: Run, recipe: str, params: Params) -> Job:
    job = earlier.job()
    if job.recipe != recipe:
        raise ModelError(
            f"{earlier.folder} is a run of {job.recipe}, not {recipe}. Choose another."
        )
    if not earlier.has(files.WEIGHTS):
        raise ModelError(
            f"{earlier.folder} has no {files.WEIGHTS}. Choose a run that finished an epoch."
        )
    ours = params.model_dump(mode="json")
    if unlike := [f"{n}={job.params[n]}" for n in params.structural if job.params[n] != ours[n]]:
        raise SettingsError(f"To go on from {earlier.folder}, set its own {', '.join(unlike)}.")
    return job


def find_again(base: BaseWeights | None) -> Generator[Event, None, BaseWeights | None]:
    """The very weights that a run was tuned on, without which its model.pt means nothing."""
    if base is None or base.folder is None:
        return base
    found = yield from base_weights.resolve(
        base.folder if Path(base.folder).is_dir() else base.source
    )
    if found.sha256 != base.sha256:
        raise ModelError(
            f"The base weights {base.source} have changed since this run was trained. Restore them "
            "or train again."
        )
    return base.model_copy(update={"folder": found.folder})


def _folders_holding(paths: Iterable[Path]) -> list[str]:
    """Few folders that hold all the files, wherever a dataset's links lead."""
    folders = {path.parent for path in paths}
    outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
    if len(outermost) > _MAX_MOUNTS:
        return [os.path.commonpath(outermost)]
    return sorted(map(str, outermost))
