"""Shifts across a change of the clocks, and their reports by command and in Dagster."""

import csv
from contextlib import closing, suppress
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import dagster as dg
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import html

from coach_pipeline.definitions import defs
from coach_runtime.errors import InputError
from coach_runtime.station.alarms import new_event
from coach_runtime.station.log.database import LogDatabase, Retention
from coach_runtime.station.log.records import Record
from coach_runtime.station.shifts.plan import Period, ShiftPlan, parse_shifts
from tests.stored import LINE, unpack
from tests.support.helpers import answer, coach

BERLIN = ShiftPlan("Europe/Berlin")
TRICK = '=1+1<script>alert("x")</script>'


def write_log(folder, start, hours):
    """A part every minute. One in twenty is rejected, and every one in the third hour."""
    with closing(LogDatabase(folder, Retention(10**9, 0, 0))) as database:
        database.add(Record(settings=BERLIN.as_settings()))
        for minute in range(60 * hours):
            time = (start + timedelta(minutes=minute)).isoformat(timespec="milliseconds")
            label = TRICK if minute // 60 == 2 else None if minute % 20 else "pit"
            verdict = "nok" if label else "ok"
            row = {"time": time, "verdict": verdict, "label": label, "job": 1 + minute % 2}
            database.add(Record(row | {"lot": TRICK if minute < 600 else "B"}))
        alarm = new_event("alarm", "rejects", TRICK, "@anna") | {"time": start.isoformat()}
        database.add(Record(events=[alarm]))


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("day", "hours"), [(date(2026, 3, 28), 7), (date(2026, 10, 24), 9)])
def test_a_night_shift_is_as_long_as_the_clocks_make_it(home, day, hours):
    write_log(home / "inspections/line2", datetime(2026, day.month, day.day, tzinfo=UTC), 36)
    report = answer("shift-report", "line2", "--from", day, "--to", day, "--job=2")
    shifts = [row for row in read_csv(report["csv"]) if row["section"] == "shift"]
    assert report["parts"] == 30 * (16 + hours)
    assert [shifts[-1][name][11:16] for name in ("start", "end")] == ["22:00", "06:00"]
    assert (int(shifts[-1]["parts"]), shifts[-1]["start"][-6:] != shifts[-1]["end"][-6:]) == (
        30 * hours,
        True,
    )


@given(
    st.sampled_from(["Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"]),
    st.lists(
        st.times().map("{:%H:%M}".format) | st.sampled_from(["02:30", "00:00"]),
        min_size=1,
        max_size=4,
        unique=True,
    ),
    st.sampled_from([(3, 29), (10, 25), (9, 6), (4, 5), (10, 4)]),
    st.integers(-2000, 2000),
)
def test_every_moment_is_in_exactly_one_shift(zone, starts, day, minutes):
    plan = ShiftPlan(zone, parse_shifts(starts))
    moment = datetime(2026, *day, tzinfo=UTC) + timedelta(minutes=minutes)
    around = list(plan.shifts_in(Period(moment - timedelta(2), moment + timedelta(2))))
    assert [one for one in around if one.start <= moment < one.end] == [plan.shift_at(moment)]


@given(st.text("0123456789-T:+Z W.,", max_size=25) | st.datetimes().map(datetime.isoformat))
def test_any_text_gives_a_time_and_shifts_or_a_message(text):
    with suppress(InputError):
        assert not text or BERLIN.parse_time(text).tzinfo is UTC
    with suppress(ValueError):
        assert ShiftPlan("UTC", parse_shifts(text)).day(date(2026, 1, 1))


def test_a_report_has_its_charts_and_keeps_names_as_text(home, tmp_path):
    write_log(home / "inspections/line2", datetime(2026, 5, 4, 4, tzinfo=UTC), 12)
    report = answer("shift-report", "line2", "--lot", TRICK, "--out", tmp_path / "lot.html")
    assert (report["parts"], report["yield"]) == (600, pytest.approx(1 - 87 / 600))
    assert report["defects"] == [{"class": TRICK, "parts": 60}, {"class": "pit", "parts": 27}]
    page = html.parse(tmp_path / "lot.html").getroot()
    assert (page.findall(".//script"), page.text_content().count(TRICK)) == ([], 7)
    assert len(page.xpath("//circle[@r=5]")) == 4
    rows = read_csv(tmp_path / "lot.csv")
    assert not [cell for row in rows for cell in row.values() if cell.startswith(("=", "@"))]
    first = next(row for row in rows if row["section"] == "p-chart")
    assert float(first["upper_limit"]) == pytest.approx(
        0.145 + 3 * (0.145 * 0.855 / 15) ** 0.5, abs=1e-5
    )
    for words, message in (
        (["--from=yesterday"], "is no time"),
        (["--from=2026-05-05", "--to=2026-05-03"], "ends before it starts"),
        (["--timezone=Berlin"], "Europe/Berlin"),
    ):
        assert message in coach("shift-report", "line2", *words).stderr
    assert "line2" in coach("shift-report", "line3").stderr


@pytest.mark.parametrize("is_migrated", [False, True])
def test_a_released_log_has_its_alarm_model_and_mark_reported(home, is_migrated):
    log = unpack(LINE, home).inspections("plates")
    if is_migrated:
        LogDatabase(log, Retention(10**9, 10**9, 1)).close()
    report = answer("shift-report", "plates", "--from=2020-01-01")
    events = {row["section"]: row["text"] for row in read_csv(report["csv"])}
    assert (report["rejected"], "darker" in events["alarm"]) == (50, True)
    assert events["model"].startswith("plates, version 1, hash ")
    assert events["mark"].endswith("was marked as good.")


def test_dagster_reports_each_day_once_it_has_ended(home):
    day = datetime.now(UTC).date() - timedelta(3)
    write_log(home / "inspections/line2", BERLIN.day(day).start, 3)
    write_log(home / "inspections/now", datetime.now(UTC) - timedelta(minutes=1), 1)
    instance = dg.DagsterInstance.ephemeral()
    context = dg.build_sensor_context(instance, definitions=defs)
    keys = [
        one.partition_key
        for one in defs.resolve_sensor_def("shift_ends").evaluate_tick(context).run_requests
    ]
    assert (keys[0], BERLIN.day(date.fromisoformat(keys[-1])).end < datetime.now(UTC)) == (
        day.isoformat(),
        True,
    )
    job = defs.resolve_job_def("report_the_shifts")
    result = job.execute_in_process(instance=instance, partition_key=keys[0])
    (done,) = result.asset_materializations_for_node("write_shift_reports")
    assert instance.get_materialized_partitions(dg.AssetKey("shift_reports")) == {keys[0]}
    assert done.metadata["parts"].value == 180
    path = home / done.metadata["line2: csv"].value.removeprefix("/coach/")
    assert read_csv(path)[0]["rejected"] == "66"
