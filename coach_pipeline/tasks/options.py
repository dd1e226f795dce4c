"""The settings that say how a model is evaluated."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator

from coach_pipeline.contract.params import Options
from coach_pipeline.tasks.rules.settings import RuleSettings

_GOAL = re.compile(
    r"(?:(recall|precision) *(?:>=|≥)|(escapes|false_rejects) *(?:<=|≤)) *(\d*[.,]?\d+) *(%?)",
    re.ASCII,
)
_AND = re.compile(r",? and |, ?(?=[a-z])")
# Each rate, with what the model does, and to which parts.
KINDS = {"escapes": ("passes", "faulty"), "false_rejects": ("rejects", "good")}
FALSE_REJECT_RATE = 0.05
MAX_ESCAPES, MAX_FALSE_REJECTS = 0.25, 0.15  # What the gate allows where no goal names the rate.
_SAMPLING_ROOM = 1.5  # A measured rate may be this many times the one that was aimed at.
_UNRELATED = "car dog bicycle chair bottle airplane banana horse laptop umbrella"


@dataclass(frozen=True)
class Goal:
    measure: str | None = None  # f1, recall or precision, in place of the default rule.
    least: float | None = None
    # For parts: the most that each rate may be.
    escapes: float | None = None
    false_rejects: float | None = None

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        fields: dict[str, Any] = {}
        for part in _AND.split(" ".join(text.lower().split())):
            new = _parse_one(part)
            if new.keys() & fields.keys():
                raise ValueError("give each goal once, and only one of f1, recall and precision")
            fields |= new
        return cls(**fields)

    @property
    def for_parts(self) -> dict[str, float]:
        limits = {"escapes": self.escapes, "false_rejects": self.false_rejects}
        return {name: limit for name, limit in limits.items() if limit is not None}

    @property
    def text(self) -> str | None:
        """Return the setting that `parse` reads as this goal."""
        parts = [rate_goal(name, limit) for name, limit in self.for_parts.items()]
        if self.measure:
            parts.insert(0, str(self) if self.least else self.measure)
        return " and ".join(parts) or None

    def __str__(self) -> str:
        return f"{self.measure} >= {self.least:g}" if self.least else "the best F1"


def rate_goal(name: str, limit: float) -> str:
    return f"{name} <= {100 * limit:g}%"


def _parse_one(text: str) -> dict[str, Any]:
    if text == "f1":
        return {"measure": text}
    if match := _GOAL.fullmatch(text):
        value = float(match[3].replace(",", ".")) / (100 if match[4] else 1)
        if match[1] and 0 < value <= 1:
            return {"measure": match[1], "least": value}
        if match[2] and value < 1:
            return {match[2]: value}
    raise ValueError(
        "write f1, or a goal such as `recall >= 0.98`, `precision >= 0.9`, `escapes <= 1%` or "
        "`false_rejects <= 5%`"
    )


def _checked(text: str) -> str:
    Goal.parse(text)
    return text


def _checked_for_a_class(text: str) -> str:
    if Goal.parse(text).for_parts:
        raise ValueError("escapes and false_rejects are of whole parts, so put them in `goal`")
    return text


class EvaluationOptions(Options):
    goal: Annotated[str, AfterValidator(_checked)] | None = Field(
        default=None,
        description="Such as `escapes <= 1%`, `false_rejects <= 2%`, `recall >= 0.98` or `f1`.",
    )
    goals: dict[str, Annotated[str, AfterValidator(_checked_for_a_class)]] = Field(
        default_factory=dict, description="A class's own goal, such as `crack: recall >= 0.99`."
    )
    rules: RuleSettings = Field(
        default_factory=RuleSettings,
        description="What makes a part faulty: sizes, counts and regions.",
    )
    false_reject_rate: float = Field(
        default=FALSE_REJECT_RATE,
        gt=0,
        lt=1,
        description="The share of good parts that thresholds are chosen to reject, at most.",
    )
    compare: bool = Field(
        default=True, description="Set the untuned and the current model beside each in its report."
    )
    unrelated_prompts: list[Annotated[str, Field(pattern=r"\S")]] = Field(
        default_factory=_UNRELATED.split,
        max_length=100,
        description="Things that are in none of your images, which the model must not find.",
    )

    @field_validator("goals", mode="before")
    @classmethod
    def _accept_a_bare_key(cls, value: object) -> object:
        return {} if value is None else value

    @field_validator("goal", mode="before")
    @classmethod
    def _accept_a_list(cls, value: object) -> object:
        return " and ".join(map(str, value)) if isinstance(value, list) else value

    def goal_of(self, name: str) -> Goal:
        return Goal.parse(self.goals.get(name, self.goal))

    @property
    def wanted_false_rejects(self) -> float:
        """Return the rate that thresholds are chosen for."""
        named = Goal.parse(self.goal).false_rejects
        return self.false_reject_rate if named is None else named

    @property
    def rate_limits(self) -> dict[str, float]:
        """Return the most escapes and false rejects that the gate allows."""
        false_rejects = max(MAX_FALSE_REJECTS, round(_SAMPLING_ROOM * self.false_reject_rate, 6))
        defaults = {"escapes": MAX_ESCAPES, "false_rejects": false_rejects}
        return defaults | Goal.parse(self.goal).for_parts
