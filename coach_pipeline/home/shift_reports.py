"""`shift-reports/NAME/`: the reports of a home's servers and stations."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from coach_pipeline.home.layout import Home, is_usable_name
from coach_runtime.errors import InputError
from coach_runtime.station.log.format import FILE_NAME
from coach_runtime.station.log.history import stored_settings
from coach_runtime.station.log.search import Selection
from coach_runtime.station.shifts import formats
from coach_runtime.station.shifts.plan import ShiftPlan
from coach_runtime.station.shifts.report import Report, make_report
from coach_runtime.storage import atomically, json_sha256, write_text


def all_logs(home: Home) -> list[Path]:
    return sorted(path.parent for path in home.folder.glob(f"inspections/*/{FILE_NAME}"))


def find_log(home: Home, words: str) -> Path:
    """Return a log's folder, given that, its server's name, or a dataset that a station serves."""
    for folder in (Path(words), *(home.logs(words) if is_usable_name(words) else ())):
        if os.path.isfile(folder / FILE_NAME):  # noqa: PTH113 (it never raises)
            return folder.resolve()
    names = ", ".join(log.name for log in all_logs(home)) or "none"
    raise InputError(f"{words!r:.200} has no log. Give its folder, or one of the home's: {names}.")


def plan_of(log: Path, given: Mapping[str, Any] = {}) -> ShiftPlan:
    return ShiftPlan.choose(given, stored_settings(log))


def report_of_day(log: Path, day: date) -> Report:
    plan = plan_of(log)
    return make_report(log, log.name, plan, Selection(*plan.day(day)))


def write_report(
    home: Home, report: Report, page: Path | None = None, table: Path | None = None
) -> tuple[Path, Path]:
    """Write the HTML and the CSV file, by default in the home. Return their paths."""
    start, end = (f"{report.plan.local(time):%Y%m%d-%H%M}" for time in report.period)
    job, lot = report.wanted.job, report.wanted.lot
    narrowed = "" if job is None and lot is None else f"-{json_sha256([job, lot])[:8]}"
    page = page or home.shift_reports / report.name / f"{start}-to-{end}{narrowed}.html"
    table = table or page.with_suffix(".csv")
    page.parent.mkdir(parents=True, exist_ok=True)
    write_text(page, formats.as_html(report))
    with atomically(table) as partial:
        partial.write_bytes(formats.as_csv(report).encode())
    return page, table
