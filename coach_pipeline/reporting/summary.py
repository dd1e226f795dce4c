"""What a step tells the person who ran it, in a form that any front end can show."""

import re
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from coach_pipeline.contract.events import Step

NOT_KNOWN = "not known"  # Of a rate of escapes or false rejects.
_RATES = ("escape_rate", "false_reject_rate", "escapes", "false_rejects")

_TITLES = {"synthetic_auroc": "AUROC on synthetic defects"}
_ABBREVIATIONS = re.compile(r"\b(ap|ap50|ap75|auroc|f1)\b")

Value = bool | int | float | str | Path | None


@dataclass(frozen=True)
class Summary:
    values: dict[str, Value] = field(default_factory=dict)  # None shows as "not measurable".
    tables: dict[str, list[dict[str, Value]]] = field(default_factory=dict)
    pictures: dict[str, Path] = field(default_factory=dict)  # Small JPEG, PNG or SVG files.
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Parity:
    """How far the ONNX model is from the PyTorch model that it was exported from."""

    measured: dict[str, float]
    faults: list[str]


def heading(column: str) -> str:
    """Return a column's heading, where its stored name alone would mislead."""
    return "this model's lead over it" if column == "lead" else column


def title_of(name: str) -> str:
    """Return a score's or a column's name as a sentence has it."""
    words = _TITLES.get(name, name).replace("_", " ")
    return _ABBREVIATIONS.sub(lambda found: found[0].upper(), words)


def show(value: Value, name: str = "") -> str:
    """Return the value as text. `name` is its column's, where that may be one of the two rates."""
    if name.endswith(_RATES) and not isinstance(value, str):
        return NOT_KNOWN if value is None else f"{value:.1%}"
    if value is None:
        return "not measurable"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def describe(step: Step, smoothed_loss: float) -> str:
    parts = [f"loss {smoothed_loss:.3f}"]
    if rate := step.units_per_second:
        parts.append(f"{rate:,.0f} {step.unit}/s" if rate >= 100 else f"{rate:.3g} {step.unit}/s")
    if step.seconds_left is not None:
        parts.append(f"{timedelta(seconds=round(step.seconds_left))} left")
    return ", ".join(parts)
