"""How well one score tells faulty parts from good ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.labels import SortedSplit
from coach_pipeline.tasks.intervals import auroc
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.scores import Estimate, Objection

Predictions = list[dict[str, Any]]  # One for each image, with its `score` and `patch_map`.
MIN_AUROC = 0.65  # Chance gives 0.5.
_FEW = 15


@dataclass(frozen=True)
class Parts:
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
        """Of finding the faulty parts."""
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
        elif (
            goal.least
            and (reached := self.measures([threshold])[str(goal.measure)][0]) < goal.least
        ):
            reason = f"It misses the goal {goal}: its {goal.measure} is {reached:.3f}."
            yield Objection(reason, f"{advice} Or lower the goal.", "missed_goal")

    @property
    def are_few(self) -> bool:
        return min(len(self.good), len(self.faulty)) < _FEW
