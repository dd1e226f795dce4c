"""What a step tells the person who ran it, in a form that any front end can show."""

from dataclasses import dataclass, field
from pathlib import Path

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


def show(value: Value) -> str:
    if value is None:
        return "not measurable"
    return f"{value:.3f}" if isinstance(value, float) else str(value)
