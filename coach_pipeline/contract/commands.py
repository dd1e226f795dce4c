"""Live commands. The host appends each as a line to the run's control.jsonl."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from coach_pipeline.contract.params import LiveRanges
from coach_runtime.errors import SettingsError, unknown_name

Action = Literal["pause", "resume", "stop", "checkpoint", "recapture", "set"]


class LiveCommand(BaseModel):
    version: int = 1
    id: str
    action: str  # Not an Action, so that an older trainer can refuse a newer host's by name.
    values: dict[str, FiniteFloat] = Field(default_factory=dict)


def check_live(ranges: LiveRanges, values: Mapping[str, object]) -> dict[str, float]:
    """Return the values as numbers, if every one may be set while training runs."""
    numbers = {}
    for name, value in values.items():
        if name not in ranges:
            raise SettingsError(unknown_name("live parameter", name, ranges))
        lowest, highest = ranges[name]
        try:
            numbers[name] = float(str(value))
        except ValueError:
            numbers[name] = float("nan")
        if not lowest <= numbers[name] <= highest:
            raise SettingsError(
                f"Bad live parameter {name}={value!s:.80}. "
                f"Give a number from {lowest:g} to {highest:g}."
            )
    return numbers
