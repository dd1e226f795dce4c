"""The settings that say how a model is evaluated."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from coach_pipeline.contract.params import Options
from coach_runtime.errors import SettingsError, unknown_name
from coach_runtime.verdicts.rules import require_box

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


def _split_at_commas(value: object) -> object:
    """Read a list as `--set` gives it."""
    return [*filter(None, map(str.strip, value.split(",")))] if isinstance(value, str) else value


class RuleSettings(Options):
    _noun = "rule"

    ignore: Annotated[list[str], BeforeValidator(_split_at_commas)] = Field(default_factory=list)
    min_size: float = Field(default=0, ge=0, le=1e12)
    min_area: float = Field(default=0, ge=0, le=1e12)
    region: Annotated[list[float] | None, BeforeValidator(_split_at_commas)] = None
    count: dict[str, Annotated[int, Field(ge=0, le=10**6)]] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _nest_the_counts(cls, values: Any) -> Any:
        """Read the key with a dot that `--set rules.count.screw=4` gives."""
        if not isinstance(values, dict):
            return values or {}
        dotted = [key for key in values if str(key).startswith("count.")]
        counts = {"count": {key.removeprefix("count."): values[key] for key in dotted}}
        return {k: v for k, v in values.items() if k not in dotted} | (counts if dotted else {})

    @field_validator("region")
    @classmethod
    def _require_a_box(cls, corners: list[float] | None) -> list[float] | None:
        if corners is not None:
            require_box(corners)
        return corners

    def require_classes_among(self, classes: Sequence[str]) -> None:
        """Raise SettingsError unless the rules make sense for these classes."""
        for name in (*self.ignore, *self.count):
            if name not in classes:
                raise SettingsError(f"In `rules`: {unknown_name('class', name, classes)}")
        if both := set(self.ignore) & set(self.count):
            raise SettingsError(f"In `rules`, {min(both)} is both ignored and counted. Choose one.")
        if set(self.ignore) == set(classes):
            raise SettingsError("`rules` ignore every class, so every part would pass. Keep one.")

    def as_fields(self) -> dict[str, Any]:
        """Return the manifest's field, or nothing if there are no rules."""
        given = self.model_dump(exclude_defaults=True)
        return {"rules": given} if given else {}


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
        description="For the verdict: `ignore`, `min_size`, `min_area`, `region` and `count`.",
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
