"""The shift reports of each day, for every log in the home, and the sensor that asks for them."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from typing import Any
from urllib.parse import quote

import dagster as dg

from coach_pipeline.defs.metadata import SHIFT_REPORTS, svg_metadata, table
from coach_pipeline.defs.partitions import Names
from coach_pipeline.home.layout import Home
from coach_pipeline.home.shift_reports import all_logs, plan_of, report_of_day, write_report
from coach_runtime.errors import CoachError
from coach_runtime.station.shifts.formats import p_chart
from coach_runtime.station.shifts.report import has_parts

# A key is a date on the plant's clocks, which may be ahead of these.
_DAYS = dg.DailyPartitionsDefinition("2026-01-01", end_offset=1)
_DAYS_BACK = 7
_SENSOR_SECONDS = 300


def shift_definitions(names: Names) -> dg.Definitions:
    # A job writes it, and it has no op or parent. Otherwise "Materialize all", `*` and `dataset*`
    # would fail, as one run cannot have both a day and a dataset for its partition.
    shift_reports = dg.AssetSpec(
        names.key("shift_reports"),
        description="A day's yield, defects, p-chart, alarms, model changes and marks, for each "
        f"station. The job {names.of('report_the_shifts')} writes any day's.",
        partitions_def=_DAYS,
        group_name="coach",
        kinds={"sqlite"},
    )

    @dg.op(name=names.of("write_shift_reports"))
    def write(context: dg.OpExecutionContext) -> None:
        day = context.partition_key
        metadata = _write_day(date.fromisoformat(day))
        context.log_event(dg.AssetMaterialization(shift_reports.key, None, metadata, day))

    @dg.job(
        name=names.of("report_the_shifts"),
        partitions_def=_DAYS,
        executor_def=dg.in_process_executor,
    )
    def job() -> None:
        """Writes a day's shift reports, as HTML and CSV."""
        write()

    sensor = dg.SensorDefinition(
        names.of("shift_ends"),
        evaluation_fn=_request_days,
        job=job,
        minimum_interval_seconds=_SENSOR_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Asks for a day's shift reports once its last shift has ended.",
    )
    return dg.Definitions(assets=[shift_reports], jobs=[job], sensors=[sensor])


def _write_day(day: date) -> dict[str, Any]:
    """Write each log's report. Raise Failure for those that cannot be read, after the others."""
    home = Home()
    rows: list[dict[str, Any]] = []
    metadata: dict[str, Any] = {}
    failures = []
    for log in all_logs(home):
        try:
            report = report_of_day(log, day)
        except CoachError as error:
            failures.append(str(error))
            continue
        total = report.total
        if not total.parts:
            continue
        for path in write_report(home, report):
            link = f"{SHIFT_REPORTS}/{quote(log.name, safe='')}/{path.name}"
            metadata[f"{log.name}: {path.suffix[1:]}"] = dg.MetadataValue.url(link)
        metadata[f"{log.name}: reject rate"] = svg_metadata(p_chart(report), "p-chart")
        figures = {"yield": f"{total.yield_:.1%}", "rejected": total.nok, "errors": total.error}
        rows.append({"station": log.name, "parts": total.parts, **figures})
    parts = sum(row["parts"] for row in rows)
    metadata = {"parts": parts, **({"stations": table(rows)} if rows else {}), **metadata}
    if failures:
        raise dg.Failure(" ".join(failures), metadata)
    return metadata


def _request_days(context: dg.SensorEvaluationContext) -> Iterator[dg.RunRequest | dg.SkipReason]:
    """Ask once for each of the last days that has ended at every station, and has parts."""
    now = datetime.now(UTC)
    days = [now.date() - timedelta(days=back) for back in range(_DAYS_BACK, -1, -1)]
    with_parts: set[date] = set()
    under_way: set[date] = set()
    for log in all_logs(Home()):
        try:
            plan = plan_of(log)
            under_way.update(day for day in days if plan.day(day).end > now)
            with_parts.update(day for day in days if has_parts(log, plan.day(day)))
        except CoachError as error:
            context.log.warning(str(error))
    due = sorted(day.isoformat() for day in with_parts - under_way)
    yield from (dg.RunRequest(key, partition_key=key) for key in due)
    if not due:
        yield dg.SkipReason("No day with parts has ended in the last week.")
