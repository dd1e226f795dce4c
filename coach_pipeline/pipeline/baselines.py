"""Scores other models on a run's validation split, as the run's own model is scored."""

from dataclasses import dataclass, replace
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import InputError, ModelError, NewerFormat, SettingsError
from coach_pipeline.contract.events import Notice, Warned
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.contract.params import differences, essential
from coach_pipeline.pipeline import goals
from coach_pipeline.pipeline.active_run import ActiveRun
from coach_pipeline.pipeline.untuned import export_untuned_like
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.registry.gate import CurrentModel
from coach_pipeline.registry.versions import Registry
from coach_pipeline.runtime.model_folder import ModelFolder
from coach_pipeline.tasks.image_task import ImageTask
from coach_pipeline.tasks.labelled_parts import Verdicts
from coach_pipeline.tasks.scores import Scores


@dataclass(frozen=True)
class Baseline:
    title: str
    scores: Scores
    predictions: Any  # None if they are another task's, which this one cannot read.
    verdicts: Verdicts | None = None  # On valid and test.


def score_untuned(active: ActiveRun, manifest: Manifest) -> Baseline:
    """With the run's own classes, prompts and choice of precision."""
    folder, exported = export_untuned_like(active, active.emit)
    manifest = replace(manifest, hashes=exported.artifacts)
    return _score(active, "the untuned model", ModelFolder(folder, manifest))


def score_current(
    active: ActiveRun, registry: Registry, number: int
) -> tuple[CurrentModel, Baseline | None]:
    record, baseline = registry.record(number), None
    then = record.verdict.candidate if record else None
    current = CurrentModel(version=number, when_promoted=then, now=None)
    current.is_pinned, folder = bool(record and record.pinned_from), None
    try:
        folder = ModelFolder.open(registry.path(number))
        fingerprint = folder.manifest.lineage.get("dataset_fingerprint")
        current.has_the_same_data = fingerprint == active.run.job().dataset_fingerprint
        current.other_settings = _other_settings(folder.manifest, active.run.job())
        weights = active.manifest and active.manifest.weights_sha256
        current.has_the_same_weights = folder.manifest.weights_sha256 == weights
        current.has_other_goals = goals.recorded(folder.manifest) != goals.goals_of(active.rules)
        baseline = _score(active, f"the current model (version {number})", folder, judges=True)
        current.now = baseline.scores
    except NewerFormat:
        raise
    except (InputError, ModelError, SettingsError) as error:
        current.is_damaged = not folder
        active.emit(Warned(message=f"Version {number} cannot be scored on this dataset: {error}"))
    return current, baseline


def _other_settings(theirs: Manifest, job: Job) -> list[str]:
    if theirs.recipe != job.recipe:
        return [f"the model was {theirs.recipe} and is now {job.recipe}"]
    params = theirs.lineage.get("params")
    return differences(essential(params), job.params_in_effect) if isinstance(params, dict) else []


def _score(active: ActiveRun, title: str, folder: ModelFolder, judges: bool = False) -> Baseline:
    """Score the model on valid. If it `judges`, also give its verdicts on valid and test."""
    active.emit(Notice(message=f"Scoring {title} on this validation split."))
    name = folder.manifest.recipe
    recipe = active.recipe if name == active.recipe.name else find_recipe(name)
    task, is_ours = recipe.task, recipe.task is active.task
    splits = active.splits if is_ours else task.read_splits(active.path(files.DATASET))
    model = active.load(recipe, folder)
    predictions = active.predict(task, model, splits["valid"]).predictions
    scores, verdicts = task.gate_scores(splits["valid"], predictions, folder.manifest), []
    if judges and isinstance(task, ImageTask):
        for split in filter(None, map(splits.get, ("valid", "test"))):
            parts = task.parts(model, split, active.predict(task, model, split).predictions)
            verdicts.append(parts.verdicts(task.point_for(model, split)))
    joined = Verdicts.joined(verdicts) if verdicts else None
    return Baseline(title, scores, predictions if is_ours else None, joined)
