"""`coach shift-report`."""

from pathlib import Path

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_result
from coach_runtime.errors import InputError


@click.command("shift-report", cls=Command)
@click.argument("name")
@click.option("--from", "start", metavar="TIME", help="Such as 2026-03-29T14:00, or a date.")
@click.option("--to", "end", metavar="TIME", help="A date counts whole, with its last shift.")
@click.option("--job", type=click.IntRange(1, 65535))
@click.option("--lot")
@click.option("--out", type=Path, metavar="FILE", help="The page. The CSV file goes beside it.")
@click.option("--shifts", metavar="TIMES", help="When each starts. Default: as on the server.")
@click.option("--timezone", metavar="ZONE", help="The plant's. Default: as on the server.")
@json_option
def shift_report(
    name: str,
    start: str | None,
    end: str | None,
    job: int | None,
    lot: str | None,
    out: Path | None,
    shifts: str | None,
    timezone: str | None,
    as_json: bool,
) -> None:
    """Report on a period, a job or a lot, by default this shift, as HTML and CSV.

    NAME is a server's or a station's, or its log's folder.
    """
    from coach_pipeline.cli.tables import printable
    from coach_pipeline.home.layout import Home
    from coach_pipeline.home.shift_reports import find_log, plan_of, write_report
    from coach_pipeline.outputs import check_output_file
    from coach_runtime.station.log.search import Selection
    from coach_runtime.station.shifts import formats
    from coach_runtime.station.shifts.report import make_report

    home = Home()
    log = find_log(home, name)
    plan = plan_of(log, {"timezone": timezone, "shifts": shifts})
    wanted = Selection(plan.parse_time(start), plan.parse_time(end, is_end=True), job, lot or None)
    if out and out.suffix.lower() not in (".html", ".htm", ".csv"):
        raise InputError(f"Give --out a name that ends in .html, not {out.name}.")
    paths = (
        [check_output_file(out.with_suffix(one), []) for one in (".html", ".csv")] if out else []
    )
    report = make_report(log, log.name, plan, wanted)
    page, table = write_report(home, report, *paths)
    total = report.total
    lines = [
        "From {:%Y-%m-%d %H:%M} to {:%Y-%m-%d %H:%M}".format(*map(plan.local, report.period))
        + f", {plan.timezone} time.",
        f"{total.parts:,} parts: {total.ok:,} ok, {total.nok:,} nok, {total.error:,} errors."
        + (f" The yield is {total.yield_:.1%}." if total.parts else ""),
        *(f"{count:>10,}  {printable(defect)}" for defect, count in report.defects[:5]),
        f"Report  {page}\nTable   {table}",
    ]
    fields = {"ok": True, **formats.as_json(report), "report": page, "csv": table}
    print_result(fields, "\n".join(lines), as_json)
