"""A rate of wrong parts, its exact upper bound, and how many parts would confirm a goal."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

_RISK = 0.05  # One-sided.
_STEPS = 10**6  # Of a bound.
_MOST_PARTS = 10**9


@dataclass(frozen=True)
class Rate:
    count: int
    parts: int
    goal: float  # The most that it may be.

    @property
    def value(self) -> float | None:
        return self.count / self.parts if self.parts else None

    @property
    def is_met(self) -> bool:
        return self.value is not None and round(self.value, 9) <= self.goal

    @property
    def upper_bound(self) -> float | None:
        """Clopper and Pearson's: the lowest rate that would rarely give so few."""
        if not self.parts:
            return None
        steps = range(1, _STEPS)
        below = bisect_left(steps, True, key=lambda n: self._rules_out(n / _STEPS, self.parts))
        return (below + 1) / _STEPS

    @property
    def more_parts(self) -> int | None:
        """How many more, all judged rightly, bring the bound within the goal, if any do."""
        if not self.goal:
            return None
        totals = range(self.parts, _MOST_PARTS)
        return bisect_left(totals, True, key=lambda total: self._rules_out(self.goal, total))

    def as_json(self) -> dict[str, Any]:
        return {
            "count": self.count,
            "parts": self.parts,
            "rate": self.value,
            "upper_bound": self.upper_bound,
            "goal": self.goal,
            "more_parts": self.more_parts,
        }

    def _rules_out(self, rate: float, parts: int) -> bool:
        """Tell whether that true rate would rarely give so few wrong ones among so many parts."""
        chance = 0.0
        for wrong in range(min(self.count, parts) + 1):
            ways = math.lgamma(parts + 1) - math.lgamma(wrong + 1) - math.lgamma(parts - wrong + 1)
            chance += math.exp(ways + wrong * math.log(rate) + (parts - wrong) * math.log1p(-rate))
        return chance <= _RISK
