"""Precision and recall against confidence, at IoU 0.5, and the threshold of a threshold."""

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.average_precision import UNMATCHED, Matches
from coach_pipeline.contract.labels import Split
from coach_pipeline.tasks.options import EvaluationOptions, Goal
from coach_pipeline.tasks.scores import Threshold
from coach_runtime.models.detector_graph import DEFAULT_THRESHOLD

STEPS = 1000  # A threshold is a whole number of these.
_GRID = np.arange(STEPS + 1) / STEPS


def steps_of(scores: NDArray[np.float64]) -> NDArray[np.intp]:
    """The highest threshold, in steps, that each score reaches."""
    return _GRID.searchsorted(scores, side="right") - 1


def step_of(threshold: float) -> int:
    return min(max(round(threshold * STEPS), 0), STEPS)


class Curve:
    """One class. Each array has an entry for every threshold from 0 to 1."""

    def __init__(self, matches: Matches, label: int) -> None:
        rows = matches.rows_of(label)
        steps, matched = steps_of(matches.scores[rows]), matches.matched[rows, 0]
        self.objects = int(matches.objects[:, label].sum())
        self.right, self.wrong = (
            np.bincount(steps[chosen], minlength=STEPS + 1)[::-1].cumsum()[::-1]
            for chosen in (matched >= 0, matched == UNMATCHED)
        )
        found, objects = self.right + self.wrong, self.objects or np.nan
        self.precision = self.right / np.where(found, found, np.nan)
        self.recall = self.right / objects
        self.f1 = 2 * self.right / (found + objects)

    def at(self, threshold: float) -> dict[str, float | None]:
        curves = {"precision": self.precision, "recall": self.recall, "f1": self.f1}
        values = {name: float(curve[step_of(threshold)]) for name, curve in curves.items()}
        return {name: None if np.isnan(value) else value for name, value in values.items()}


def choose_all(split: Split, matches: Matches, options: EvaluationOptions) -> list[Threshold]:
    return [
        choose(Curve(matches, label), options.goal_of(name))
        for label, name in enumerate(split.classes)
    ]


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
    if (meets := held >= goal.least)[1:].any():
        return Threshold(_best(np.where(meets, gained, np.nan)), f"Chosen to meet {goal}.")
    reason = f"The goal {goal} cannot be met: the most is {np.nanmax(held[1:]):.3f}."
    return Threshold(_best(curve.f1), f"{reason} Chosen for the best F1 instead.")


def _best(values: NDArray[np.float64]) -> float:
    """The middle of the first stretch of best values, so far from the scores on either side."""
    is_best = np.append(values[1:] == np.nanmax(values[1:]), False)
    first = int(is_best.argmax())
    return (1 + first + int(is_best[first:].argmin()) // 2) / STEPS
