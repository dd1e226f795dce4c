"""Gives an exported model its operating point: what a usable frame is, and its thresholds."""

from dataclasses import replace

from coach_pipeline.home import goals
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.stages.precisions import disagreeing_graphs, without_graph
from coach_pipeline.stages.predictions import valid_predictions
from coach_pipeline.tasks.base import Evidence
from coach_pipeline.tasks.image_task import ImageTask
from coach_runtime import files
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import file_sha256
from coach_runtime.verdicts.profile import Profile


def describe_frames(active: ActiveRun, task: ImageTask) -> None:
    """Write the profile of a model that has just been exported, and give it its frame checks."""
    predictions = valid_predictions(active).predictions
    profile, fields = task.describe_frames(_model(active), active.splits, predictions)
    _adopt_profile(active, _manifest(active).with_fields(**fields), profile)


def calibrate(active: ActiveRun, task: ImageTask, before: Manifest | None) -> None:
    """Choose the thresholds for the run's goals and rules. `before` is what its folder holds."""
    _choose_thresholds(active, task)
    if active.manifest == before:
        return
    # Other thresholds can part two graphs that agreed, so the rest are compared again.
    while precision := next(disagreeing_graphs(active, _model(active).operating_point), None):
        active.model = None
        active.adopt(without_graph(_manifest(active), precision))
        active.run.remove(files.GRAPHS[precision], files.SPEED)
        _choose_thresholds(active, task)
    model = _model(active)
    if files.PROFILE in _manifest(active).hashes and model.profile is not None:
        predictions = valid_predictions(active).predictions
        profile = task.with_scores(model.profile, model, active.splits["valid"], predictions)
        _adopt_profile(active, _manifest(active), profile)


def _choose_thresholds(active: ActiveRun, task: ImageTask) -> None:
    manifest, options, valid = _manifest(active), active.rules, active.splits["valid"]
    if rules := options.rules.as_fields():
        task.check_rules(valid, options.rules)
    fields = {k: v for k, v in manifest.fields.items() if k not in ("rules", goals.FIELD)}
    fields |= rules | goals.as_fields(goals.goals_of(options), active.goals_in_files)
    active.adopt(manifest := replace(manifest, fields=fields))
    predictions = valid_predictions(active).predictions
    evidence = Evidence(_model(active), valid, predictions, options, run_dir=active.run.folder)
    chosen = task.calibrate(evidence).thresholds
    active.adopt(manifest.with_fields(thresholds={name: one.value for name, one in chosen.items()}))


def _adopt_profile(active: ActiveRun, manifest: Manifest, profile: Profile) -> None:
    profile.write(path := active.path(files.PROFILE))
    active.adopt(replace(manifest, hashes=manifest.hashes | {files.PROFILE: file_sha256(path)}))


def _manifest(active: ActiveRun) -> Manifest:
    assert active.manifest
    return active.manifest


def _model(active: ActiveRun) -> ImageModel:
    model = active.own_model()
    assert isinstance(model, ImageModel)
    return model
