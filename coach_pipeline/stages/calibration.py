"""Gives an exported model its operating point: what a usable frame is, and its thresholds."""

from dataclasses import replace

import numpy as np

from coach_pipeline.contract.labels import Sample, SortedSplit, Split
from coach_pipeline.home import goals
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.stages.precisions import disagreeing_graphs, without_graph
from coach_pipeline.stages.predictions import valid_predictions
from coach_pipeline.tasks.base import Evidence
from coach_pipeline.tasks.image_task import ImageTask
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.rules.fields import as_fields
from coach_runtime import files
from coach_runtime.models.drift import MAX_HELD_OUT, MAX_TRAIN, frames_of, scoring_key
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.manifest import Manifest
from coach_runtime.sampling import spread
from coach_runtime.storage import file_sha256
from coach_runtime.verdicts import frame_checks
from coach_runtime.verdicts.operating_point import UNKNOWN_THRESHOLD
from coach_runtime.verdicts.profile import Measured, Profile
from coach_runtime.verdicts.rules import IMAGES


def describe_frames(active: ActiveRun, task: ImageTask) -> None:
    """Write the profile of a model that has just been exported, and give it its frame checks."""
    train = active.splits["train"]
    valid = active.splits["valid"]
    held_out = _held_out(active, task)
    model = _model(active)
    chosen = spread(train.samples, MAX_TRAIN)
    frames = frames_of(model, map(model.reader.opener, chosen))
    profile = Profile.of(
        [Measured(frame) for frame in frames],
        [Measured(one.frame) for one in held_out.predictions if one.frame],
        scoring_key(model),
    )
    is_good = np.array([shows_no_defect(valid, sample) for sample in (*chosen, *held_out.samples)])
    sizes = np.array([(one.width, one.height) for one in (*train.samples, *valid.samples)])
    ranges = frame_checks.ranges_of(profile, is_good) | frame_checks.size_ranges(*sizes.T)
    fields = frame_checks.FrameLimits.of(frames).as_fields() | {frame_checks.FIELD: ranges}
    _adopt_profile(active, _manifest(active).with_fields(**fields), profile.with_labels(is_good))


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
        # Drift compares the line's scores with valid's, at these thresholds.
        scores = model.profile.table["score"].copy()
        scores[model.profile.trained :] = _held_out(active, task).scores(model.operating_point)
        table = model.profile.table | {"score": scores}
        profile = replace(model.profile, table=table, scoring=scoring_key(model))
        _adopt_profile(active, _manifest(active), profile)


def _held_out(active: ActiveRun, task: ImageTask) -> LabelledParts:
    """Return the parts of valid that the profile has."""
    predictions = valid_predictions(active).predictions
    parts = task.parts(_model(active), active.splits["valid"], predictions, active.frames_of)
    return parts.select(spread(range(len(parts.samples)), MAX_HELD_OUT))


def shows_no_defect(split: Split, sample: Sample) -> bool:
    return not (split.is_faulty(sample) if isinstance(split, SortedSplit) else sample.annotations)


def _choose_thresholds(active: ActiveRun, task: ImageTask) -> None:
    manifest = _manifest(active)
    options = active.rules
    valid = active.splits["valid"]
    if options.rules.given:
        task.check_rules(valid, options.rules)
    rules = as_fields(options.rules, valid.bit_depth)
    renewed = "rules", IMAGES, goals.FIELD, UNKNOWN_THRESHOLD
    fields = {name: value for name, value in manifest.fields.items() if name not in renewed}
    fields |= rules | goals.as_fields(goals.goals_of(options), active.goals_in_files)
    manifest = replace(manifest, fields=fields)
    active.adopt(manifest)
    predictions = valid_predictions(active).predictions
    evidence = Evidence(
        _model(active),
        valid,
        predictions,
        options,
        run_dir=active.run.folder,
        frames_of=active.frames_of,
    )
    chosen = task.calibrate(evidence)
    fields = {"thresholds": {name: one.value for name, one in chosen.thresholds.items()}}
    if chosen.unknown_threshold is not None:
        fields[UNKNOWN_THRESHOLD] = chosen.unknown_threshold
    active.adopt(manifest.with_fields(**fields))


def _adopt_profile(active: ActiveRun, manifest: Manifest, profile: Profile) -> None:
    path = active.path(files.PROFILE)
    profile.write(path)
    active.adopt(replace(manifest, hashes=manifest.hashes | {files.PROFILE: file_sha256(path)}))


def _manifest(active: ActiveRun) -> Manifest:
    assert active.manifest
    return active.manifest


def _model(active: ActiveRun) -> ImageModel:
    model = active.own_model()
    assert isinstance(model, ImageModel)
    return model
