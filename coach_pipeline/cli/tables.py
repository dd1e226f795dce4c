"""Plain tables for a terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from coach_pipeline.reporting.summary import heading, show


def table(rows: Sequence[Mapping[str, Any]], absent: str | None = None) -> str:
    """Lay the rows out in columns. `absent` stands for None, in place of "not measurable"."""

    def cell(row: Mapping[str, Any], column: str) -> str:
        if column not in row:
            return absent or ""
        text = show(row[column], column)
        return absent if absent is not None and text == show(None) else text

    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [[*map(heading, columns)], *([cell(row, column) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def overall(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if not isinstance(value, list | str)}


def scores_text(metrics: Mapping[str, Any]) -> str:
    """Return the overall scores on a line, then each table, then any verdict."""
    line = ", ".join(f"{name} {show(value, name)}" for name, value in overall(metrics).items())
    tables = [table(rows) for rows in metrics.values() if isinstance(rows, list) and rows]
    sentences = [value for value in metrics.values() if isinstance(value, str)]
    return "\n\n".join([line, *tables, *sentences])


def printable(text: str) -> str:
    """Escape control characters, as a user's text must not steer the terminal."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
