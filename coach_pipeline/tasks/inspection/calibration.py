"""How well one score tells faulty parts from good ones, and where its threshold goes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.cross_validation import CrossValidation, HeldOut
from coach_pipeline.contract.labels import Sample, SortedImages, SortedSplit
from coach_pipeline.tasks.base import Evidence
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.scores import Estimate, Mistakes, Objection, Threshold, auroc
from coach_pipeline.tasks.thresholds import (
    Calibration,
    default_threshold,
    expected_false_rejects,
    nearest_to_meet,
    unknown_threshold,
)
from coach_runtime import files
from coach_runtime.models.inspectors import Inspector
from coach_runtime.verdicts.operating_point import NOK

Predictions = list[dict[str, Any]]  # One for each image, with its `score` and `patch_map`.
InspectorEvidence = Evidence[Inspector, SortedSplit, Predictions]
MIN_AUROC = 0.65  # Chance gives 0.5.
# Of the false rejects, for a classifier's check for unknown defects. It is small because a new
# batch of good parts is a little unlike the old ones too.
_UNKNOWN_SHARE = 0.02


@dataclass(frozen=True)
class PartScores:
    good: NDArray[np.float64]
    faulty: NDArray[np.float64]

    @classmethod
    def of(cls, split: SortedSplit, predictions: Predictions) -> Self:
        scores = np.array([one["score"] for one in predictions])
        is_faulty = np.array([split.is_faulty(sample) for sample in split.samples])
        return cls(scores[~is_faulty], scores[is_faulty])

    @property
    def auroc(self) -> Estimate:
        return auroc(self.good, self.faulty)

    def measures(self, thresholds: Sequence[float]) -> dict[str, NDArray[np.float64]]:
        """Return the recall, precision and F1 of finding the faulty parts, at each threshold."""
        right, wrong = (
            len(s) - np.sort(s).searchsorted(thresholds) for s in (self.faulty, self.good)
        )
        return {
            "recall": right / max(len(self.faulty), 1),
            "precision": right / np.maximum(right + wrong, 1),
            "f1": 2 * right / np.maximum(right + wrong + len(self.faulty), 1),
        }

    def objections(self, threshold: float, goal: Goal, advice: str) -> Iterator[Objection]:
        if goal.least and not len(self.faulty):
            reason = f"The goal {goal} is not measurable, as there are no faulty parts."
            yield Objection(reason, "Add faulty parts, or remove the goal.", "missed_goal")
        elif goal.least:
            reached = self.measures([threshold])[str(goal.measure)][0]
            if reached < goal.least:
                reason = f"It misses the goal {goal}: its {goal.measure} is {reached:.3f}."
                yield Objection(reason, f"{advice} Or lower the goal.", "missed_goal")


def cross_validated(run_dir: Path | None) -> list[tuple[Sample, HeldOut]]:
    """Return the images that the trainer scored. A run from an earlier release has none."""
    if not (run_dir and (run_dir / files.CROSS_VALIDATION).exists()):
        return []
    splits = SortedImages.read(run_dir / files.DATASET).splits
    images = CrossValidation.read(run_dir / files.CROSS_VALIDATION).images
    return [(splits[one.split].samples[one.row], one) for one in images]


def calibrate_scores(
    evidence: InspectorEvidence, valid: LabelledParts, are_distances: bool
) -> Calibration:
    """Choose by the default rule or the goal's measure, then move it to meet any goal for parts."""
    point = evidence.model.operating_point
    options = evidence.options
    goal = Goal.parse(options.goal)
    scored = cross_validated(evidence.run_dir)
    left_out = [sample for sample, one in scored if one.looks_faulty]
    valid = valid.without(left_out)
    on_valid = valid.scores(replace(point, unknown_threshold=None))
    unknown = [one.unknown_score for _, one in scored if one.unknown_score is not None]
    unknown_from = unknown_threshold(unknown, _UNKNOWN_SHARE * options.wanted_false_rejects)
    point = replace(point, unknown_threshold=unknown_from)
    if unknown_from is not None:
        scored = [(sample, _with_unknown(one, unknown_from)) for sample, one in scored]

    # The trainer's score of an image in valid comes last, as it allows for near-duplicates.
    unseen = {s.path: (s, score, 0) for s, score in zip(valid.samples, on_valid, strict=True)}
    unseen |= {s.path: (s, h.score, h.near_duplicates) for s, h in scored if not h.looks_faulty}
    samples, scores, duplicates = zip(*unseen.values(), strict=True)
    is_faulty = np.array([evidence.split.is_faulty(sample) for sample in samples])
    good = np.array(scores)[~is_faulty]
    faulty = np.array(scores)[is_faulty]
    if not len(good):
        return Calibration({NOK: Threshold(0.5, "The default, as there are no good parts.")})

    threshold = default_threshold(
        good, faulty, options.wanted_false_rejects, are_distances=are_distances
    )
    if goal.measure and valid.is_faulty.any() and not valid.is_faulty.all():
        threshold = threshold_for_measure(
            PartScores(on_valid[~valid.is_faulty], on_valid[valid.is_faulty]), goal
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
    on_train = Mistakes(sum(trained), len(trained))
    return Calibration({NOK: threshold}, expected, left_out, on_train, unknown_from)


def _with_unknown(image: HeldOut, threshold: float) -> HeldOut:
    """Give the top score to a part that is rejected as unknown, so that both share one rate."""
    is_rejected = (image.unknown_score or 0) >= threshold
    return image.model_copy(update={"score": 1.0}) if is_rejected else image


def threshold_for_measure(parts: PartScores, goal: Goal) -> Threshold:
    """Choose for the best F1, or for a goal of recall or precision."""
    scores = np.unique([0, *parts.good, *parts.faulty])
    # Half way between neighbours, so far from the scores on either side.
    halfway = (scores[1:] + scores[:-1]) / 2
    candidates = np.array(sorted([0.5, *halfway], key=lambda one: abs(one - 0.5)))
    measures = parts.measures(candidates.tolist())
    if goal.least and measures[str(goal.measure)].max() >= goal.least:
        other = measures["precision" if goal.measure == "recall" else "recall"]
        best = np.where(measures[str(goal.measure)] >= goal.least, other, -1).argmax()
        return Threshold(float(candidates[best]), f"It was chosen to meet {goal}.")
    return Threshold(float(candidates[measures["f1"].argmax()]), "It was chosen for the best F1.")
