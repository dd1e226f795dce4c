"""Writes the headline's figures into the README and docs/performance.md."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from benchmarks.headline import BASELINE, Result

_TABLE = re.compile(r"(<!-- `make bench` writes this table\. -->\n)(?:\|.*\n)*")


def write_tables(root: Path, results: Sequence[Result]) -> None:
    _replace_table(root / "README.md", short_table(results))
    _replace_table(root / "docs/performance.md", whole_table(results))


def short_table(results: Sequence[Result]) -> str:
    """Return each starting point's range over its datasets, so that the weakest shows."""
    rows = []
    for start, group in groupby(results, lambda one: one.start):
        own = list(group)
        refused = sum(not one.promoted for one in own)
        rows.append(
            [
                start,
                f"{len(own)}, of which coach refuses {refused}" if refused else f"{len(own)}",
                _range("{:.0%}", (one.escapes for one in own)),
                _range("{:.0%}", (one.false_rejects for one in own)),
                _range("{:.0f}", (one.milliseconds for one in own)),
                _range("{:.0f}", (one.minutes for one in own)),
            ]
        )
    columns = "You have|Datasets|Escapes|False rejects|Milliseconds a part|Minutes to train"
    return _table(columns.split("|"), rows)


def whole_table(results: Sequence[Result]) -> str:
    rows = [
        [
            one.start,
            f"`{one.dataset}`",
            f"`{one.model}`" + ("" if one.promoted else ", refused"),
            f"{one.escapes:.1%} of {one.faulty}",
            f"{one.false_rejects:.1%} of {one.good}",
            f"{one.milliseconds:.0f}",
            f"{one.minutes:.1f} min, {one.peak_gb:.1f} GB",
            f"{one.baseline_escapes:.1%}, {one.baseline_milliseconds:.0f}",
        ]
        for one in results
    ]
    columns = f"You have|Dataset|Model|Escapes|False rejects|ms|Training|{BASELINE}: escapes, ms"
    return _table(columns.split("|"), rows)


def _range(form: str, values: Iterable[float]) -> str:
    low, *others = sorted(values)
    return " to ".join(dict.fromkeys(map(form.format, [low, *others[-1:]])))


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(cells)} |\n" for cells in (columns, *rows))
    return "".join([header, "|---" * len(columns) + "|\n", *body])


def _replace_table(page: Path, table: str) -> None:
    text, count = _TABLE.subn(lambda found: found[1] + table, page.read_text())
    if count != 1:
        raise ValueError(f"{page} must have one table that `make bench` writes.")
    page.write_text(text)
