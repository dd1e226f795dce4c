"""The training stage: works out the job, and has the trainer do it."""

import os
import shutil
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from coach_pipeline.contract.events import Listener, Notice, Warned
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.params import BaseParams, Params, differences
from coach_pipeline.recipes import flips
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import BUILT_IN
from coach_pipeline.reporting.plots import Curves
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.tasks.base import Dataset
from coach_pipeline.tasks.labelled_dataset import ImageDataset, LabelledDataset
from coach_pipeline.training import base_weights
from coach_pipeline.training.context import RunContext, training_device
from coach_pipeline.training.migrations import as_if_keyed, is_of_first_release, stated_params
from coach_pipeline.training.run_folder import (
    EXPORTED,
    SCORED,
    TRAINED,
    Run,
    TrainingRecord,
    describe_work,
    work_key,
)
from coach_pipeline.training.runners import JobRequest, Program, find_program
from coach_runtime import files
from coach_runtime.errors import ModelError, SettingsError
from coach_runtime.models.devices import Device, usable_cores
from coach_runtime.storage import atomically, file_sha256, write_text

_MAX_MOUNTS = 32


@dataclass(frozen=True)
class Plan:
    job: Job
    program: Program
    dataset: Dataset
    initial_weights: Path | None

    def starting_from(self, weights: Path | None, sha256: str | None) -> Self:
        """Return the plan for tuned weights. With no path, they are in the run's folder."""
        job = self.job.model_copy(update={"initial_sha256": sha256})
        return replace(self, job=job, initial_weights=weights)


def train(active: ActiveRun, plan: Plan) -> None:
    """Train, go on from a checkpoint of the same work, or find that it is already done."""
    run = active.run
    with active.working_on("training"):
        earlier = _earlier_job(run, plan.job)
        if not earlier:
            plan.job.write(active.path(files.JOB))  # First, since it marks the folder as a run's.
        # Written again in any case, as the same images may now lie elsewhere.
        plan.dataset.write(active.path(files.DATASET))
        sha256 = file_sha256(active.path(files.DATASET))
        job = plan.job.model_copy(update={"dataset_sha256": sha256})
        if earlier and run.is_trained:
            _keep_finished(active, earlier, job)
        else:
            if earlier:
                job = _resumed_job(active, earlier, job)
            _run_trainer(active, replace(plan, job=job))
        if not run.has(files.CURVES) and (curves := Curves(run.events())):
            write_text(active.path(files.CURVES), curves.svg())


def make_plan(
    recipe: AnyRecipe, dataset: Dataset, context: RunContext, params: BaseParams, emit: Listener
) -> Plan:
    """Work out the job. Quick mistakes are found before weights are fetched or an image built."""
    if not isinstance(params, recipe.params_type):
        raise SettingsError(
            f"{recipe.name} takes {recipe.params_type.__name__}, not {type(params).__name__}."
        )
    device = training_device(context)
    if device.fell_back:
        emit(Warned(message=f"Training on the CPU: {device.reason}"))
    base = initial = None
    if earlier := _earlier_run(params.checkpoint):
        theirs = _trained_job(earlier, recipe.name)
        params = _with_defaults(params, _shape_of(theirs, params))
        _require_same_shape(earlier, theirs, params)
        base = base_weights.find_again(theirs.base, emit)
        initial = earlier.folder / files.WEIGHTS
    elif params.checkpoint and not recipe.base_model and recipe is BUILT_IN.get(recipe.name):
        raise SettingsError(
            f"{recipe.name} has no base weights, so checkpoint must be an earlier run's folder, "
            f"and {params.checkpoint} is not. Fix or unset it."
        )
    elif source := params.checkpoint or (None if context.image else recipe.base_model):
        base = base_weights.resolve(source, emit)
    program = find_program(recipe, context, device, emit)
    if base is None and recipe.base_model:  # A pinned image may have the weights inside.
        baked = program.image.baked_base if program.image else None
        base = baked or base_weights.resolve(recipe.base_model, emit)
    run = Run(Path(context.run_dir))
    begun = run.job() if run.has(files.JOB) else None
    stated = stated_params(_suited(recipe, params, begun, device), begun)
    if recipe.choose_params and isinstance(dataset, LabelledDataset):
        stated |= recipe.choose_params(dataset.labels.splits["train"], stated, emit)
    job = Job(
        recipe=recipe.name,
        trainer=recipe.image.entry_point,
        steps=["train"],
        params=stated | _open_flips(stated, dataset, begun, emit),
        cache_gb=context.cache_gb,
        live=dict(params.live),
        processes=_processes(recipe, context, device, stated.get("gradient_accumulation", 1), emit),
        device=device.kind,
        device_reason=device.reason,
        runner=program.runner,
        image_digest=program.digest,
        revision=recipe.revision,
        trainer_key=program.key,
        base=base,
        initial_sha256=file_sha256(initial) if initial else None,
        dataset_fingerprint=dataset.fingerprint,
        dataset_folders=_folders_holding(dataset.files()),
    )
    return Plan(job, program, dataset, initial)


def warm_start(plan: Plan, current: Run, params: BaseParams, emit: Listener) -> Plan:
    """Start from the current model's weights, or say why that cannot be."""
    try:
        theirs = _trained_job(current, plan.job.recipe)
        _require_same_shape(current, theirs, params.of_job(plan.job.params))
        base = plan.job.base
        if not (base.are(theirs.base) if base else theirs.base is None):
            raise ModelError(f"{current.folder} was tuned from other base weights.")
    except (ModelError, SettingsError) as error:
        emit(Warned(message=f"This run starts from the base, not the current model. {error}"))
        return plan
    emit(Notice(message=f"Starting from the current model, version {current.folder.name}."))
    tuned = current.folder / files.WEIGHTS
    return plan.starting_from(tuned, file_sha256(tuned))


def _keep_finished(active: ActiveRun, earlier: Job, job: Job) -> None:
    """Record where the dataset and the base now lie, and say that the work is done."""
    moved = {name: getattr(job, name) for name in ("dataset_folders", "dataset_sha256", "base")}
    earlier.model_copy(update=moved).write(active.path(files.JOB))
    active.emit(Notice(message=f"This work is already done: {active.run.folder} is finished."))
    if earlier.trainer_key != job.trainer_key:
        advice = "To train with this one, start a new run in another folder."
        active.emit(Notice(message=f"It was done by another trainer. {advice}"))


def _resumed_job(active: ActiveRun, earlier: Job, job: Job) -> Job:
    if work_key(earlier) != work_key(job):
        cause = "This run began with another image, trainer or device"
        effect = "it will not end exactly as an unbroken one would"
        active.emit(Warned(message=f"{cause}, so {effect}."))
    return job.model_copy(update={"size_is_longer_side": active.run.job().size_is_longer_side})


def _run_trainer(active: ActiveRun, plan: Plan) -> None:
    active.run.remove(files.TRAINING, files.CURVES, *EXPORTED, *SCORED)
    active.manifest = active.model = None
    if plan.initial_weights:
        with atomically(active.path(files.INITIAL_WEIGHTS)) as partial:
            shutil.copyfile(plan.initial_weights, partial)
    began = time.monotonic()
    request = JobRequest(
        plan.job, active.run, active.context, plan.program, active.emit, active.stop
    )
    result = active.runner.run(request)
    TrainingRecord(
        job=plan.job,
        seconds=time.monotonic() - began,
        results=result.results or {},
        artifacts={n: h for n, h in result.artifacts.items() if n != files.CHECKPOINT},
    ).write(active.path(files.TRAINING))


def _earlier_job(run: Run, job: Job) -> Job | None:
    """Return the job whose work the folder holds, if any. Raise if that is other work."""
    kept = [*TRAINED, *EXPORTED, *SCORED]
    if not run.has(files.JOB):  # Then these are somebody's own.
        kept += [files.DATASET, files.SAFETENSORS, files.INITIAL_WEIGHTS, files.EXPORT_JOB]
    held = [name for name in kept if run.has(name)]
    if not held:
        run.remove(files.CONTROL)
        return None
    unlike = [f"it has no {files.JOB}"]
    if run.has(files.JOB):
        earlier = as_if_keyed(run.job(), job, run.is_stopped)
        unlike = differences(describe_work(earlier), describe_work(job))
        if not unlike:
            return earlier
    raise SettingsError(
        f"{run.folder} already holds {held[0]} from other work: {'; '.join(unlike)}. "
        "Undo that to go on with it, or start a new run in another folder."
    )


def _suited(recipe: AnyRecipe, params: BaseParams, begun: Job | None, device: Device) -> BaseParams:
    """Fill in the recipe's defaults for a GPU, if the run begins or began on one."""
    began_on = begun.device if begun else device.kind
    if began_on != "cuda" or is_of_first_release(params, begun):
        return params
    return _with_defaults(params, recipe.gpu_params)


def _open_flips(
    params: dict[str, Any], dataset: Dataset, begun: Job | None, emit: Listener
) -> dict[str, bool]:
    """Return the flips that `params` leave open: as the run began, or chosen from the data."""
    names = [name for name in flips.PARAMETERS if params.get(name, False) is None]
    began_with = begun.params if begun else {}
    kept = {name: began_with[name] for name in names if name in began_with}
    if not isinstance(dataset, ImageDataset):
        return dict.fromkeys(names, False) | kept
    return kept | flips.choose_flips(dataset.labels.splits["train"], params | kept, emit)


def _with_defaults(params: BaseParams, defaults: Mapping[str, Any]) -> BaseParams:
    """Fill in what the user left unset."""
    return params.model_validate({**defaults, **params.model_dump(exclude_unset=True)})


def _shape_of(job: Job, params: BaseParams) -> dict[str, Any]:
    """Return the structural values of a job of the same recipe."""
    return params.of_job(job.params).model_dump(mode="json", include=set(params.structural))


def _processes(
    recipe: AnyRecipe, context: RunContext, device: Device, batches: int, emit: Listener
) -> int:
    """Return how many processes share a step of so many batches."""
    gpus = len(device.gpus)
    if device.kind == "cuda" and (context.processes or 0) > gpus:
        raise SettingsError(
            f"processes is {context.processes}, but training can see {gpus} GPU(s). Lower it."
        )
    offered = context.processes or gpus
    if offered > batches and issubclass(recipe.params_type, Params):
        advice = "For more, raise gradient_accumulation and lower batch_size in proportion."
        news = f"Training in {batches} of {offered} processes, one for each batch of a step."
        emit(Notice(message=f"{news} {advice}"))
    return min(offered or min(recipe.cpu_processes, usable_cores()), batches)


def _earlier_run(checkpoint: str | None) -> Run | None:
    if not checkpoint:
        return None
    path = Path(checkpoint).expanduser()
    is_part = path.name in (files.WEIGHTS, files.SAFETENSORS, files.CHECKPOINT)
    folder = (path.parent if is_part else path).resolve()  # `current` may move on.
    return Run(folder) if (folder / files.JOB).is_file() else None


def _trained_job(earlier: Run, recipe: str) -> Job:
    """Return the job of a run that has weights of this recipe."""
    job = earlier.job()
    if job.recipe != recipe:
        raise ModelError(
            f"{earlier.folder} is a run of {job.recipe}, not {recipe}. Choose another."
        )
    if not earlier.has(files.WEIGHTS):
        raise ModelError(
            f"{earlier.folder} has no {files.WEIGHTS}. Choose a run that finished an epoch."
        )
    return job


def _require_same_shape(earlier: Run, job: Job, params: BaseParams) -> None:
    ours = params.model_dump(mode="json")
    unlike = [f"{n}={value}" for n, value in _shape_of(job, params).items() if value != ours[n]]
    if unlike:
        raise SettingsError(f"To go on from {earlier.folder}, set its own {', '.join(unlike)}.")


def _folders_holding(paths: Iterable[Path]) -> list[str]:
    """Return a few folders that hold all the files, wherever a dataset's links lead."""
    folders = {path.parent for path in paths}
    outermost = [folder for folder in folders if folders.isdisjoint(folder.parents)]
    if len(outermost) > _MAX_MOUNTS:
        return [os.path.commonpath(outermost)]
    return sorted(map(str, outermost))
