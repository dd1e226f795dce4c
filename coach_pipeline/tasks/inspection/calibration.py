"""The one threshold of `anomaly` and `classifier`, from the trainer's cross-validation."""

from pathlib import Path

import numpy as np

from coach_pipeline.contract.cross_validation import CrossValidation, HeldOut
from coach_pipeline.contract.labels import Sample, SortedImages
from coach_pipeline.tasks.base import Evidence
from coach_pipeline.tasks.inspection.parts import Parts
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.scores import Mistakes, Threshold
from coach_pipeline.tasks.thresholds import (
    Calibration,
    default_threshold,
    expected_false_rejects,
    nearest_to_meet,
)
from coach_runtime import files
from coach_runtime.verdicts.operating_point import NOK


def cross_validated(run_dir: Path | None) -> list[tuple[Sample, HeldOut]]:
    """Return the images that the trainer scored. A run from an earlier release has none."""
    if not (run_dir and (run_dir / files.CROSS_VALIDATION).exists()):
        return []
    splits = SortedImages.read(run_dir / files.DATASET).splits
    images = CrossValidation.read(run_dir / files.CROSS_VALIDATION).images
    return [(splits[one.split].samples[one.row], one) for one in images]


def calibrate_scores(evidence: Evidence, valid: LabelledParts, are_distances: bool) -> Calibration:
    """Choose by the default rule or the goal's measure, then move it to meet any goal for parts."""
    point, options = evidence.model.operating_point, evidence.options
    scored, goal = cross_validated(evidence.run_dir), Goal.parse(options.goal)
    left_out = [sample for sample, one in scored if one.looks_faulty]
    valid = valid.without(left_out)
    on_valid = valid.scores(point)

    # The trainer's score of an image in valid comes last, as it allows for near-duplicates.
    unseen = {s.path: (s, score, 0) for s, score in zip(valid.samples, on_valid, strict=True)}
    unseen |= {s.path: (s, h.score, h.near_duplicates) for s, h in scored if not h.looks_faulty}
    samples, scores, duplicates = zip(*unseen.values(), strict=True)
    is_faulty = np.array([evidence.split.is_faulty(sample) for sample in samples])
    good, faulty = np.array(scores)[~is_faulty], np.array(scores)[is_faulty]
    if not len(good):
        return Calibration({NOK: Threshold(0.5, "The default, as there are no good parts.")})

    threshold = default_threshold(
        good, faulty, options.wanted_false_rejects, are_distances=are_distances
    )
    if goal.measure and valid.is_faulty.any() and not valid.is_faulty.all():
        threshold = threshold_for_measure(
            Parts(on_valid[~valid.is_faulty], on_valid[valid.is_faulty]), goal
        )
    if goal.for_parts:
        on_the_line = valid.scores_on_the_line(point)
        value = nearest_to_meet(goal, valid.is_faulty, on_the_line, threshold.value)
        if value is not None and value != threshold.value:
            threshold = Threshold(value, "It was moved to meet the goal for parts.")
    independent = float((1 / (1 + np.array(duplicates)[~is_faulty])).sum())
    expected = expected_false_rejects(good, threshold.value, independent, len(left_out))
    trained = [
        one.score >= threshold.value
        for sample, one in scored
        if one.split == "train" and not (one.looks_faulty or evidence.split.is_faulty(sample))
    ]
    return Calibration({NOK: threshold}, expected, left_out, Mistakes(sum(trained), len(trained)))


def threshold_for_measure(parts: Parts, goal: Goal) -> Threshold:
    """Choose for the best F1, or for a goal of recall or precision."""
    scores = np.unique([0, *parts.good, *parts.faulty])
    # Half way between neighbours, so far from the scores on either side.
    halfway = (scores[1:] + scores[:-1]) / 2
    candidates = np.array(sorted([0.5, *halfway], key=lambda one: abs(one - 0.5)))
    measures, reason = parts.measures(candidates.tolist()), "It was chosen for the best F1."
    wanted = measures["f1"]
    if goal.least and (meets := measures[str(goal.measure)] >= goal.least).any():
        other = measures["precision" if goal.measure == "recall" else "recall"]
        wanted, reason = np.where(meets, other, -1), f"It was chosen to meet {goal}."
    return Threshold(float(candidates[wanted.argmax()]), reason)
