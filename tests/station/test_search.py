"""Searches and counts against a plain reading of the rows, and the rows under their cap."""

import random
import sqlite3
from collections import Counter
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.line import read_parts
from coach_runtime.station.log import search as searching
from coach_runtime.station.log.database import LogDatabase, Retention
from coach_runtime.station.log.records import Record
from coach_runtime.station.log.search import PAGE_SIZE, Selection, search
from coach_runtime.station.shifts.plan import ShiftPlan
from coach_runtime.station.shifts.report import make_report

START = datetime(2026, 5, 4, 5, tzinfo=UTC)
SIGNS = "aB0%_\"'*- "
CHOICES = {
    "job": [1, 2],
    "lot": ["L'1", "L2"],
    "verdict": ["ok", "nok", "error"],
    "label": ["pit", "dent"],
}


def fill(database, count, make, begin=0):
    for number in range(begin, begin + count):
        time = (START + timedelta(seconds=7 * number)).isoformat(timespec="milliseconds")
        database.add(Record({"time": time, "key": f"{number:08}"} | make(number)))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Most of its ids are indexed. Some verdicts change after their row is written."""
    folder, chance = tmp_path_factory.mktemp("searched"), random.Random(0)

    def make(number):
        fields = {name: chance.choice(values) for name, values in CHOICES.items()}
        part_id = "".join(chance.choices(SIGNS, k=chance.randrange(9))) or None
        return fields | {"part_id": part_id, "purpose": None if number % 9 else "try"}

    with closing(LogDatabase(folder, Retention(10**9, 0, 0))) as database:
        fill(database, 900, make)
        fill(database, 60, lambda number: {"verdict": "error"}, begin=500)
        database.index_part_ids()
        fill(database, 100, make, begin=900)
    return folder


minutes = st.none() | st.integers(0, 130).map(lambda count: START + timedelta(minutes=count))
selections = st.builds(
    Selection, minutes, minutes, *(st.sampled_from([None, None, *one]) for one in CHOICES.values())
)


def rows_in(log, wanted):
    names = ["id", "time", "part_id", "purpose", *CHOICES]
    rows = [dict(zip(names, row, strict=True)) for row in read_parts(log, ", ".join(names))]
    return [
        row
        for row in reversed(rows)
        if all(getattr(wanted, name) in (None, row[name]) for name in CHOICES)
        and (wanted.start or START)
        <= datetime.fromisoformat(row["time"])
        < (wanted.end or datetime.now(UTC))
    ]


@given(
    selections, st.text(SIGNS + "Ab", max_size=4), st.none() | st.integers(1, 1100), st.booleans()
)
def test_a_search_finds_what_reading_every_row_does(log, wanted, text, before, uses_the_index):
    def matches(part_id):
        return (
            text.lower() in (part_id or "").lower()
            if len(text) != 1 != len(text) - 1
            else text == part_id
        )

    rows = [row for row in rows_in(log, wanted) if matches(row["part_id"])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(searching, "_MAX_SCANNED", 0 if uses_the_index else 10**6)
        found = search(log, wanted, text, before=before)
    expected = [row["id"] for row in rows if row["id"] < (before or 10**6)]
    assert [row["id"] for row in found] == expected[:PAGE_SIZE]


@given(minutes, st.sampled_from([None, 1]), st.sampled_from([None, "L'1"]))
def test_a_report_counts_what_reading_every_row_does(log, start, job, lot):
    wanted = Selection(start or START, None, job, lot)
    rows = [row for row in rows_in(log, wanted) if not row["purpose"]]
    report = make_report(log, "line", ShiftPlan("UTC"), wanted)
    verdicts = Counter(row["verdict"] for row in rows)
    assert report.total == (verdicts["ok"], verdicts["nok"], verdicts["error"])
    assert dict(report.defects) == Counter(row["label"] for row in rows if row["verdict"] == "nok")
    assert sum(one.tally.judged for one in report.subgroups) == report.total.judged


@pytest.mark.parametrize("every", [50, 1])
def test_the_files_stay_under_the_cap_and_rejects_last_longest(tmp_path, every):
    cap, sizes = 1_000_000, []

    def make(number):
        verdict = "ok" if number % every else "nok"
        return {"verdict": verdict, "part_id": f"SN-{number:07}", "reason": "x" * 300}

    with closing(LogDatabase(tmp_path, Retention(cap, 0, 0))) as database:
        for begin in range(0, 12_000, 20):
            fill(database, 20, make, begin)
            database.index_part_ids()
            while database.remove_oldest():
                pass
            sizes.append(sum(path.stat().st_size for path in tmp_path.glob("log.sqlite*")))
    assert 0.85 * cap < max(sizes) <= cap
    ids = {id_ for (id_,) in read_parts(tmp_path, "id")}
    assert ids >= set(range(11_800, 12_001))
    if every == 50:
        assert (len(ids) < 2000, ids >= set(range(1, 12_000, 50))) == (True, True)
    report = make_report(tmp_path, "line", ShiftPlan("UTC"), Selection(START))
    assert (report.total.parts == 12_000, report.lost_before is None) == (every == 50,) * 2
    assert [len(search(tmp_path, Selection(), text)) for text in ("0000051", "0011999")] == [0, 1]
    with closing(sqlite3.connect(tmp_path / "log.sqlite")) as database:
        stale = "SELECT COUNT(*) FROM part_ids('\"SN-\"') WHERE rowid NOT IN (SELECT id FROM parts)"
        assert database.execute(stale).fetchone() == (0,)


def test_runs_of_zeros_are_found_and_no_search_indexes_every_row(tmp_path, monkeypatch):
    with closing(LogDatabase(tmp_path, Retention(10**9, 0, 0))) as database:
        fill(database, 2000, lambda number: {"verdict": "ok", "part_id": f"SN-{number:08}"})
        database.index_part_ids()
    found = {text: search(tmp_path, Selection(), text) for text in ("sn-0000000", "0" * 8, "0" * 9)}
    assert [len(rows) for rows in found.values()] == [10, 1, 0]
    plans, reading = [], searching.reading

    @contextmanager
    def explaining(folder):
        with reading(folder) as database:
            statements = []
            database.set_trace_callback(statements.append)
            yield database
            database.set_trace_callback(None)
            for statement in (one for one in statements if one.startswith("SELECT parts.id")):
                plans.extend(row[3] for row in database.execute(f"EXPLAIN QUERY PLAN {statement}"))

    monkeypatch.setattr(searching, "reading", explaining)
    search(tmp_path, Selection())
    assert any("SEARCH parts USING INTEGER PRIMARY KEY" in step for step in plans)
