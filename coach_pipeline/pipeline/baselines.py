"""Scores other models on a run's validation split, as the run's own model was scored."""

import shutil
from collections.abc import Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import partial_path
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.events import Event, Notice
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.execution.context import RunContext, cache_folder
from coach_pipeline.execution.run_folder import Run, work_key
from coach_pipeline.pipeline import steps
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.recipes.extras import KeysUntunedModels, KeysValidation
from coach_pipeline.registry.gate import Scores
from coach_pipeline.runtime.devices import choose_device
from coach_pipeline.runtime.model_folder import read_manifest

UNTUNED_FOLDER, SCORES_FOLDER = "untuned", "scores"
_SCORES = "scores.json"


@dataclass(frozen=True)
class Scored:
    scores: Scores
    predictions: Path


def score_untuned(run: Run, context: RunContext) -> Generator[Event, None, Scored]:
    """The run's own manifest, so the same classes and prompts, with the graph before training."""
    job, manifest = run.job(), read_manifest(run.folder)
    recipe = find_recipe(job.recipe)
    key: object = work_key(job)
    if isinstance(recipe, KeysUntunedModels):
        shape = recipe.untuned_key(manifest)
        key = [job.recipe, job.base and job.base.sha256, job.image_digest, shape]
    place = Run(cache_folder(context) / UNTUNED_FOLDER / json_sha256(key)[:16])
    copy_dataset = partial(shutil.copyfile, run.folder / files.DATASET)
    exported = yield from steps.export_untuned(recipe, job, copy_dataset, place, context)
    untuned = manifest.model_copy(update={"hashes": exported.artifacts, "precisions": {}})
    return (yield from _score("the untuned model", place.folder, untuned, run, context))


def score_model(
    title: str, folder: Path, run: Run, context: RunContext
) -> Generator[Event, None, Scored]:
    return (yield from _score(title, folder, read_manifest(folder), run, context))


def _score(
    title: str, folder: Path, manifest: Manifest, run: Run, context: RunContext
) -> Generator[Event, None, Scored]:
    job = run.job()
    ours, theirs = find_recipe(job.recipe), find_recipe(manifest.recipe)
    split = (
        ours.validation_key(run.folder)
        if isinstance(ours, KeysValidation)
        else job.dataset_fingerprint
    )
    model = manifest.model_dump(exclude={"lineage", "parity", "thresholds"})
    key = json_sha256([model, split, choose_device(context.device).kind])
    kept = cache_folder(context) / SCORES_FOLDER / key[:16]
    with suppress(ModelError):
        if (kept / files.PREDICTIONS).exists():
            return Scored(Scores.read(kept / _SCORES), kept / files.PREDICTIONS)

    yield Notice(message=f"Scoring {title} on this validation split.")
    stage = partial_path(kept)
    try:
        # Copies, since ONNX Runtime refuses weights that are links.
        sources = {name: folder / name for name in manifest.runtime_hashes}
        _copy(stage, sources | {files.DATASET: run.folder / files.DATASET})
        manifest.write(stage / files.MANIFEST)
        theirs.predict_validation(stage, context.device)
        scores = Scores.of(theirs.evaluate(stage))
        kept.mkdir(exist_ok=True)
        (stage / files.PREDICTIONS).replace(kept / files.PREDICTIONS)
        scores.write(kept / _SCORES)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
    return Scored(scores, kept / files.PREDICTIONS)


def _copy(folder: Path, sources: Mapping[str, Path]) -> None:
    for name, source in sources.items():
        if not source.is_file():
            raise ModelError(f"{source} is missing. Restore it.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)
