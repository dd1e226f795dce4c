"""Scores with their 95% intervals, and all else that a task tells the gate about a model."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from coach_pipeline.reporting.summary import Summary, Value
from coach_runtime.stored import Stored

Waivable = Literal["missed_goal", "missed_class", "lost_masks"]
_ALSO_COMPARED = "mask_ap"
Z = 1.96
_GRID = np.linspace(0, 1, 10_001)


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% interval. None means not measurable."""

    value: float | None
    low: float | None = None
    high: float | None = None

    def __str__(self) -> str:
        if self.value is None:
            return "not measurable"
        if self.low is None or self.high is None:
            return f"{self.value:.3f}"
        return f"{self.value:.3f} ({self.low:.3f} to {self.high:.3f})"


@dataclass(frozen=True)
class Threshold:
    value: float
    reason: str


class Mistakes(NamedTuple):
    """Wrong verdicts of one kind, and the parts on which one could be made."""

    wrong: int
    parts: int

    @property
    def rate(self) -> float | None:
        return self.wrong / self.parts if self.parts else None


class Scores(Stored):
    """One ONNX model on one validation split. None means not measurable."""

    overall: dict[str, float | None] = Field(min_length=1)  # The first is the one that decides.
    per_class: dict[str, float | None]
    estimate: Estimate | None = None  # Of the first, where the task gives intervals.
    has_masks: bool = False
    # Escapes and false rejects on valid and test together, where there are good parts.
    mistakes: dict[str, Mistakes] = Field(default_factory=dict)

    @classmethod
    def of(cls, summary: Summary) -> Self:
        metric = next(iter(summary.values), "score")
        names = [metric, *({_ALSO_COMPARED} & summary.values.keys())]
        rows = [row for row in summary.tables.get("per_class", []) if "class" in row]
        return cls(
            overall={name: _number(summary.values.get(name)) for name in names},
            per_class={str(row["class"]): _number(row.get(metric)) for row in rows},
        )

    @property
    def metric(self) -> str:
        return next(iter(self.overall))

    @property
    def score(self) -> float | None:
        return self.overall[self.metric]


def _number(value: Value) -> float | None:
    return float(value) if isinstance(value, int | float) and value == value else None


@dataclass(frozen=True)
class Objection:
    """A reason to refuse or to doubt a model, and what to try next."""

    reason: str
    advice: str
    kind: Waivable | None = None  # The entry of `allow` that waives it.


def share(count: int, total: int) -> Estimate:
    return Estimate(count / total, *wilson(count / total, total, Z)) if total else Estimate(None)


def wilson(value: float, trials: float, z: float) -> tuple[float, float]:
    middle = (value * trials + z**2 / 2) / (trials + z**2)
    reach = z * math.sqrt(trials * value * max(1 - value, 0) + z**2 / 4) / (trials + z**2)
    return max(middle - reach, 0), min(middle + reach, 1)


def auroc(good: ArrayLike, faulty: ArrayLike) -> Estimate:
    """Return the AUROC with Newcombe's interval, which stays wide if few images separate well."""
    below = np.sort(good)
    above = np.asarray(faulty)
    pairs = below.size * above.size
    if not pairs:
        return Estimate(None)
    value = float(
        sum(below.searchsorted(above, side).sum() for side in ("left", "right")) / 2 / pairs
    )
    shape = (1 - _GRID) / (2 - _GRID) + _GRID / (1 + _GRID)
    variance = _GRID * (1 - _GRID) * (1 + ((below.size + above.size) / 2 - 1) * shape) / pairs
    within = np.append(_GRID[(_GRID - value) ** 2 <= Z**2 * variance], value)
    return Estimate(value, float(within.min()), float(within.max()))
