"""A period's report as a page, as a table for a spreadsheet, and as JSON."""

import io
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from coach_runtime.spreadsheet import write_csv
from coach_runtime.station.shifts.report import Report, Tally
from coach_runtime.station.style.templates import templates_in

_COLUMNS = (
    *("section", "start", "end", "job", "lot", "parts", "passed", "rejected", "errors", "yield"),
    *("reject_rate", "lower_limit", "upper_limit", "text", "user"),
)
_DIGITS = 6


def as_html(report: Report) -> str:
    return _render("report.html", report)


def p_chart(report: Report) -> str:
    """Return the reject rate over time, with its control limits, as SVG."""
    return _render("p_chart.svg", report)


def as_csv(report: Report) -> str:
    """Return one table, whose first column says what each row is."""
    file = io.StringIO()
    rows = ([_cell(report, row.get(name)) for name in _COLUMNS] for row in _rows(report))
    write_csv(file, _COLUMNS, rows)
    return f"\ufeff{file.getvalue()}"  # Without the mark, Excel does not read it as UTF-8.


def as_json(report: Report) -> dict[str, Any]:
    """Return the totals and the defects."""
    times = {name: _cell(report, time) for name, time in report.period._asdict().items()}
    defects = [{"class": name, "parts": count} for name, count in report.defects]
    return {"name": report.name, **times, **_figures(report.total), "defects": defects}


def _rows(report: Report) -> Iterator[dict[str, Any]]:
    wanted = {"job": report.wanted.job, "lot": report.wanted.lot}
    whole = report.period._asdict() | wanted
    lost = (
        report.lost_before and f"The log has no parts before {_cell(report, report.lost_before)}."
    )
    yield {"section": "total", **whole, **_figures(report.total), "text": lost}
    for period, job, lot, tally in report.groups:
        yield {"section": "shift", **period._asdict(), "job": job, "lot": lot, **_figures(tally)}
    for name, count in report.defects:
        yield {"section": "defect", **whole, "rejected": count, "text": name}
    for period, tally, lower, upper in report.subgroups:
        limits = {"lower_limit": lower, "upper_limit": upper}
        yield {"section": "p-chart", **period._asdict(), **wanted, **_figures(tally), **limits}
    for time, kind, message, ended, user in report.events:
        yield {"section": kind, "start": time, "end": ended, "text": message, "user": user}


def _figures(tally: Tally) -> dict[str, Any]:
    counts = {
        "parts": tally.parts,
        "passed": tally.ok,
        "rejected": tally.nok,
        "errors": tally.error,
    }
    return counts | {"yield": tally.yield_, "reject_rate": tally.reject_rate}


def _cell(report: Report, value: object) -> object:
    if isinstance(value, datetime):
        return report.plan.local(value).isoformat(timespec="seconds")
    return round(value, _DIGITS) if isinstance(value, float) else value


def _render(template: str, report: Report) -> str:
    found = templates_in(Path(__file__).parent).get_template(template)
    return found.render(report=report, clock=partial(_clock, report))


def _clock(report: Report, moment: datetime, pattern: str = "%Y-%m-%d %H:%M") -> str:
    return f"{report.plan.local(moment):{pattern}}"
