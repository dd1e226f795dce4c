"""A detector's thresholds: chosen for each class's objects, then moved together for whole parts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.average_precision import UNMATCHED, Matches
from coach_pipeline.contract.cross_validation import look_faulty
from coach_pipeline.contract.labels import Split
from coach_pipeline.tasks.detection.predictions import Results, detections_by_image
from coach_pipeline.tasks.labelled_parts import LabelledParts, MeasuredFrame, with_poses
from coach_pipeline.tasks.options import EvaluationOptions, Goal
from coach_pipeline.tasks.scores import Threshold
from coach_pipeline.tasks.thresholds import (
    MIN_PARTS,
    Calibration,
    default_threshold,
    expected_false_rejects,
    nearest_to_meet,
    unknown_threshold,
)
from coach_runtime.models.detector_graph import DEFAULT_THRESHOLD
from coach_runtime.verdicts.operating_point import (
    DetectorPrediction,
    OperatingPoint,
    is_unknown,
    judge,
    relative_scores,
)
from coach_runtime.verdicts.results import DetectorVerdict
from coach_runtime.verdicts.rules import Rules

STEPS = 1000  # A threshold is a whole number of these.
_GRID = np.arange(STEPS + 1) / STEPS
_NOISE = 0.05  # As a part's score. Under this, a candidate says nothing of the part.
_UNKNOWN_SHARE = 0.4  # The most of the false rejects that the check for unknown defects may take.


def steps_of(scores: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the highest threshold, in steps, that each score reaches."""
    return _GRID.searchsorted(scores, side="right") - 1


def step_of(threshold: float) -> int:
    return min(max(round(threshold * STEPS), 0), STEPS)


class Curve:
    """One class. Each array has an entry for every threshold from 0 to 1."""

    def __init__(self, matches: Matches, label: int) -> None:
        rows = matches.rows_of(label)
        steps = steps_of(matches.scores[rows])
        matched = matches.matched[rows, 0]
        self.objects = int(matches.objects[:, label].sum())
        self.right, self.wrong = (
            np.bincount(steps[chosen], minlength=STEPS + 1)[::-1].cumsum()[::-1]
            for chosen in (matched >= 0, matched == UNMATCHED)
        )
        found = self.right + self.wrong
        objects = self.objects or np.nan
        self.precision = self.right / np.where(found, found, np.nan)
        self.recall = self.right / objects
        self.f1 = 2 * self.right / (found + objects)

    def at(self, threshold: float) -> dict[str, float | None]:
        curves = {"precision": self.precision, "recall": self.recall, "f1": self.f1}
        values = {name: float(curve[step_of(threshold)]) for name, curve in curves.items()}
        return {name: None if np.isnan(value) else value for name, value in values.items()}


def choose(curve: Curve, goal: Goal) -> Threshold:
    if not curve.objects:
        reason = "The default: with no objects to find, nothing is measurable."
        return Threshold(DEFAULT_THRESHOLD, reason)
    if not curve.right[1]:
        return Threshold(DEFAULT_THRESHOLD, "The default: no threshold finds any.")
    if not goal.least:
        return Threshold(_best(curve.f1), "Chosen for the best F1.")
    is_recall = goal.measure == "recall"
    held, gained = (curve.recall, curve.precision) if is_recall else (curve.precision, curve.recall)
    meets = held >= goal.least
    if meets[1:].any():
        return Threshold(_best(np.where(meets, gained, np.nan)), f"Chosen to meet {goal}.")
    reason = f"The goal {goal} cannot be met: the most is {np.nanmax(held[1:]):.3f}."
    return Threshold(_best(curve.f1), f"{reason} Chosen for the best F1 instead.")


def _best(values: NDArray[np.float64]) -> float:
    """Return the middle of the first stretch of best values, far from the scores beside it."""
    is_best = np.append(values[1:] == np.nanmax(values[1:]), False)
    first = int(is_best.argmax())
    return (1 + first + int(is_best[first:].argmin()) // 2) / STEPS


def detected_parts(
    split: Split, results: Results, rules: Rules, frames: Sequence[MeasuredFrame] | None = None
) -> LabelledParts:
    """Return the split's parts. One is faulty if its labels would get `nok` under the rules."""
    certain = OperatingPoint(dict.fromkeys(split.classes, 0.5), rules)
    labels, predictions = (
        with_poses(
            [*map(DetectorPrediction, detections_by_image(split, one))], split.samples, rules
        )
        for one in (labels_as_results(split), results)
    )
    is_faulty = [judge(labelled, certain).verdict == "nok" for labelled in labels]
    if frames:
        predictions = [
            replace(prediction, frame=one.frame, unknown_map=one.unknown_map)
            for prediction, one in zip(predictions, frames, strict=True)
        ]
    return LabelledParts(split.samples, np.array(is_faulty, np.bool_), predictions)


def calibrate_parts(
    parts: LabelledParts,
    point: OperatingPoint,
    for_objects: Mapping[str, Threshold],
    options: EvaluationOptions,
    unknown_scores: Sequence[float] = (),
) -> Calibration:
    """Move the defects' thresholds together, from those that suit their objects best.

    The `unknown_scores` of unseen images give the threshold for unknown defects.
    """
    rate = options.wanted_false_rejects
    unknown_from = unknown_threshold(unknown_scores, _UNKNOWN_SHARE * rate)
    values = {name: one.value for name, one in for_objects.items()}
    point = replace(point, thresholds=values, unknown_threshold=unknown_from)
    goal = Goal.parse(options.goal)
    scores = parts.scores(replace(point, unknown_threshold=None))
    # A wrong count scores 1 at any threshold.
    is_good = ~parts.is_faulty & (scores < 1)
    is_rejected = np.array([is_unknown(one, point) for one in parts.predictions])
    if is_good.any():
        rate -= min(float(is_rejected[is_good].mean()), _UNKNOWN_SHARE * rate)
    cut = Threshold(DetectorVerdict.threshold, "")
    left_out = []
    good = None
    if is_good.sum() >= MIN_PARTS and not goal.measure:
        faulty = scores[parts.is_faulty & (scores < 1)]
        rows = np.flatnonzero(is_good)[look_faulty(scores[is_good].tolist(), faulty.tolist())]
        rows = rows[[not parts.samples[row].is_corrected for row in rows]]
        left_out = [parts.samples[row] for row in rows]
        is_good[rows] = False
        good = scores[is_good].clip(min=_NOISE)
        cut = default_threshold(good, faulty, rate, preferred=cut.value)
    if goal.for_parts:
        kept = parts.without(left_out)
        value = nearest_to_meet(goal, kept.is_faulty, kept.scores_on_the_line(point), cut.value)
        if value not in (None, cut.value):
            cut = Threshold(value, "Moved to meet the goal for parts.")
    fixed = {*point.rules.count, *point.rules.ignore}
    fixed |= set() if goal.for_parts else options.goals.keys()
    thresholds = {
        name: one if name in fixed or cut.value == DetectorVerdict.threshold else _moved(one, cut)
        for name, one in for_objects.items()
    }
    if good is None:
        return Calibration(thresholds, unknown_threshold=unknown_from)
    good = np.where(is_rejected[is_good], 1, good)
    expected = expected_false_rejects(good, cut.value, len(good), len(left_out))
    return Calibration(thresholds, expected, left_out, unknown_threshold=unknown_from)


def _moved(threshold: Threshold, cut: Threshold) -> Threshold:
    """Return the threshold at which a part is rejected from a score of `cut` up."""
    value = float(relative_scores(threshold.value, 1 - cut.value))
    # Whole steps, as the report counts in, and away from where it was, so that a goal is kept.
    step = (np.floor if cut.value < DetectorVerdict.threshold else np.ceil)(value * STEPS)
    return Threshold(max(float(step), 1) / STEPS, cut.reason)


def labels_as_results(split: Split) -> Results:
    return [
        {"image_id": sample.id, "category_id": split.category_ids[one.label]}
        | {"bbox": one.box_xywh, "score": 1}
        | ({"segmentation": one.mask} if one.mask else {})
        for sample in split.samples
        for one in sample.annotations
    ]
