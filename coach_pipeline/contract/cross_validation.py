"""`cross_validation.json`: each image's score from a model that has not seen it, or its like."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel

from coach_runtime.stored import Stored

_MAX_MISTAKES = 0.1  # If more of the good parts look faulty, the fault is the model's.
MIN_SCORES = 15  # Fewer do not show what is usual.
MIN_SPREAD = 0.03  # Of the logarithm. Scores vary by more than this from one part to the next.


class HeldOut(BaseModel):
    split: str
    row: int
    score: float
    near_duplicates: int = 0
    looks_faulty: bool = False  # It is filed as good, and was left out of the model.
    probabilities: list[float] = []  # Of each class, from a classifier.
    unknown_score: float | None = None  # From a classifier: how unlike the other good parts it is.


class CrossValidation(Stored):
    images: list[HeldOut]


def fit_log_normal(scores: ArrayLike, lowest: float) -> tuple[float, float]:
    """Return the mean and deviation of the logarithms, going by that share of the lowest scores.

    Faulty parts among the good ones score high, so they hardly move it.
    """
    levels = np.linspace(0.05, lowest, 15)
    expected = [NormalDist().inv_cdf(level) for level in levels]
    spread, mean = np.polyfit(expected, np.quantile(np.log(scores), levels), 1)
    return float(mean), max(float(spread), MIN_SPREAD)


def look_faulty(good: Sequence[float], faulty: Sequence[float]) -> NDArray[np.bool_]:
    """Tell which good parts score higher than half of the faulty ones, for a model of both."""
    if not len(faulty):
        return np.zeros(len(good), np.bool_)
    is_high = np.asarray(good) > np.median(faulty)
    return is_high if is_high.sum() <= _MAX_MISTAKES * len(good) else np.zeros_like(is_high)
