"""The settings that say how a model is evaluated."""

import re
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator

from coach_pipeline.contract.params import Options

_GOAL = re.compile(r"(recall|precision) *(?:>=|≥) *(\d*[.,]?\d+) *(%?)", re.ASCII)
_UNRELATED = "car dog bicycle chair bottle airplane banana horse laptop umbrella"


@dataclass(frozen=True)
class Goal:
    measure: str = "f1"
    least: float | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if (text := " ".join(text.lower().split())) == "f1":
            return cls()
        match = _GOAL.fullmatch(text)
        least = float(match[2].replace(",", ".")) / (100 if match[3] else 1) if match else 0
        if not (match and 0 < least <= 1):
            raise ValueError("write f1, or a goal such as `recall >= 0.98` or `precision >= 0.9`")
        return cls(match[1], least)

    def __str__(self) -> str:
        return f"{self.measure} >= {self.least:g}" if self.least else "the best F1"


def _checked(text: str) -> str:
    Goal.parse(text)
    return text


GoalText = Annotated[str, AfterValidator(_checked)]


class EvaluationOptions(Options):
    goal: GoalText = Field(
        default="f1", description="How thresholds are chosen: `f1`, or such as `recall >= 0.98`."
    )
    goals: dict[str, GoalText] = Field(
        default_factory=dict, description="A class's own goal, such as `crack: recall >= 0.99`."
    )
    false_reject_rate: float = Field(
        default=0.05, gt=0, lt=1, description="The share of good parts that `anomaly` may reject."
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

    def goal_of(self, name: str) -> Goal:
        return Goal.parse(self.goals.get(name, self.goal))
