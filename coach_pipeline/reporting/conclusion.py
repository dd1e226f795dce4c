"""What every report opens with: whether to ship the model, its two rates, and the next step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from coach_pipeline.reporting.summary import NOT_KNOWN

_HEADLINES = {"good": "Ship it.", "unsure": "Ship it, but know this:", "bad": "Not yet, because:"}


@dataclass(frozen=True)
class Rate:
    """Wrong verdicts of one kind, in words."""

    value: str = NOT_KNOWN
    interval: str = ""
    count: str = ""  # Such as "7 of 100 faulty parts in test".

    def __str__(self) -> str:
        return f"{self.value} ({self.interval}), {self.count}" if self.count else self.value


@dataclass(frozen=True)
class RateRow:
    title: str
    meaning: str
    own: Rate
    live: Rate | None = None  # The live model's, on the same parts.


@dataclass(frozen=True)
class Conclusion:
    tone: Literal["good", "unsure", "bad"]
    reasons: Sequence[str] = ()  # Why the gate refuses it, or else what is in doubt.
    next_step: str = ""
    notes: Sequence[str] = ()
    rates: Sequence[RateRow] = ()
    live_version: int | None = None  # The one that `rates` compare it with.

    @property
    def headline(self) -> str:
        return _HEADLINES[self.tone]

    @property
    def outcome(self) -> str:
        return " ".join([self.headline, *self.reasons])

    def describe_rate(self, row: RateRow) -> str:
        live = f" Version {self.live_version}: {row.live.value}." if row.live else ""
        return f"{row.own}.{live}"

    def describe_rates(self) -> list[str]:
        return [f"{row.title}: {self.describe_rate(row)}" for row in self.rates]

    def __str__(self) -> str:
        next_step = [f"Next step: {self.next_step}"] if self.next_step else []
        return "\n".join([self.outcome, *self.describe_rates(), *next_step, *self.notes])
