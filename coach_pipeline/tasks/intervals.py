"""95% intervals for shares, and for the area under a ROC curve."""

import math

import numpy as np
from numpy.typing import ArrayLike

from coach_pipeline.reporting.summary import NOT_KNOWN
from coach_pipeline.tasks.scores import Estimate

Z = 1.96
_GRID = np.linspace(0, 1, 10_001)


def share(count: int, total: int) -> Estimate:
    return Estimate(count / total, *wilson(count / total, total, Z)) if total else Estimate(None)


def wilson(value: float, trials: float, z: float) -> tuple[float, float]:
    middle = (value * trials + z**2 / 2) / (trials + z**2)
    reach = z * math.sqrt(trials * value * max(1 - value, 0) + z**2 / 4) / (trials + z**2)
    return max(middle - reach, 0), min(middle + reach, 1)


def auroc(good: ArrayLike, faulty: ArrayLike) -> Estimate:
    """With Newcombe's score interval, which stays wide when a few images separate perfectly."""
    below, above = np.sort(good), np.asarray(faulty)
    if not (pairs := below.size * above.size):
        return Estimate(None)
    value = float(
        sum(below.searchsorted(above, side).sum() for side in ("left", "right")) / 2 / pairs
    )
    shape = (1 - _GRID) / (2 - _GRID) + _GRID / (1 + _GRID)
    variance = _GRID * (1 - _GRID) * (1 + ((below.size + above.size) / 2 - 1) * shape) / pairs
    within = np.append(_GRID[(_GRID - value) ** 2 <= Z**2 * variance], value)
    return Estimate(value, float(within.min()), float(within.max()))


def percent(rate: Estimate) -> str:
    if rate.value is None:
        return NOT_KNOWN
    return f"{rate.value:.1%} ({rate.low:.1%} to {rate.high:.1%})"
