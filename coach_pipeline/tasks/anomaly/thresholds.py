"""A threshold for a false-reject rate, from held-out good parts."""

import math

import numpy as np

from coach_pipeline.tasks.inspection.parts import Parts
from coach_pipeline.tasks.intervals import percent, share_above
from coach_pipeline.tasks.scores import Estimate, Threshold


def choose(parts: Parts, rate: float) -> tuple[Threshold, Estimate]:
    """With the share of new good parts that it will reject."""
    count = len(parts.good)
    allowed = math.floor(rate * (count + 1) + 1e-9)
    rank = min(max(allowed, 1), count)
    good = np.sort(parts.good)[::-1]
    value, expected = float(good[rank - 1]) + 1e-6, share_above(rank, count)
    reason = f"It was set for a false_reject_rate of {rate:g}, on {count} held-out good parts."
    if len(above := parts.faulty[parts.faulty > value]):
        value = (value + float(above.min())) / 2
        expected = Estimate(expected.value, 0, expected.high)
        reason += " It was then raised half way to the next faulty part, so the rate may be lower."
    reason += f" Expect it to reject {percent(expected)} of good parts made and lit as these."
    if not allowed:
        needed = math.ceil(1 / rate - 1 - 1e-9)
        reason += f" So few cannot promise {rate:g}: that takes {needed}. Add good images."
    return Threshold(min(value, 1), reason), expected
