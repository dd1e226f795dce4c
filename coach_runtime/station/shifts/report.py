"""The figures of a period, a job or a lot, from the log's counts."""

import math
import sqlite3
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from coach_runtime.errors import InputError
from coach_runtime.station.log.format import FILE_NAME
from coach_runtime.station.log.history import reading
from coach_runtime.station.log.search import Selection
from coach_runtime.station.marks import Marks
from coach_runtime.station.shifts.plan import Period, ShiftPlan
from coach_runtime.verdicts.results import ANOMALY

_MINUTE = timedelta(minutes=1)
_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 240, 480, 1440)  # Minutes in a subgroup of the p-chart.
_MAX_SUBGROUPS = 48
_SIGMAS = 3
_TALLY = ", ".join(f"TOTAL(parts * (verdict = '{name}'))" for name in ("ok", "nok", "error"))


class Tally(NamedTuple):
    ok: int = 0
    nok: int = 0
    error: int = 0

    @property
    def parts(self) -> int:
        return self.ok + self.nok + self.error

    @property
    def judged(self) -> int:
        return self.ok + self.nok

    @property
    def yield_(self) -> float | None:
        """The share that passed. A part with an error did not."""
        return self.ok / self.parts if self.parts else None

    @property
    def reject_rate(self) -> float | None:
        """Of those that were judged."""
        return self.nok / self.judged if self.judged else None


class Group(NamedTuple):
    """The parts of one shift, job and lot."""

    period: Period
    job: int | None
    lot: str
    tally: Tally


class Subgroup(NamedTuple):
    """A point of the p-chart, with its control limits."""

    period: Period
    tally: Tally
    lower: float
    upper: float

    @property
    def is_out_of_control(self) -> bool:
        return not self.lower <= (self.tally.reject_rate or 0) <= self.upper


class Event(NamedTuple):
    time: datetime
    kind: str  # alarm, model, check or mark.
    message: str
    ended: datetime | None = None
    user: str | None = None  # Who acknowledged an alarm, ran a check or made a mark.


@dataclass(frozen=True)
class Report:
    name: str
    plan: ShiftPlan
    wanted: Selection
    period: Period
    total: Tally
    groups: list[Group]
    defects: list[tuple[str, int]]  # Rejected parts by the class that decided, commonest first.
    subgroups: list[Subgroup]
    events: list[Event]
    lost_before: datetime | None  # If the log's cap has removed some of the period.


def make_report(
    folder: Path, name: str, plan: ShiftPlan, wanted: Selection, with_events: bool = True
) -> Report:
    """Add up the parts of production. With nothing wanted, it is the shift under way."""
    if not (folder / FILE_NAME).is_file():
        raise InputError(f"{folder} has no {FILE_NAME}. Give a server's name, or its log's folder.")
    if wanted.start and wanted.end and wanted.start >= wanted.end:
        raise InputError("The period ends before it starts. Swap its times.")
    now = datetime.now(UTC)
    if wanted == Selection():
        wanted = Selection(*plan.shift_at(now))
    with reading(folder, with_counts=True) as database:
        database.commit()
        database.execute("BEGIN")  # So that the figures agree, while parts arrive.
        busy = _span(database, wanted)
        start = wanted.start or (busy.start if busy else min(wanted.end or now, now))
        period = Period(start, wanted.end or (busy.end if busy else max(start, now)))
        groups = list(_groups(database, wanted, plan, period, busy)) if busy else []
        total = Tally(*map(sum, zip(*(group.tally for group in groups), strict=True)))
        events: list[Event] = []
        if with_events:
            is_narrowed = wanted.job is not None or wanted.lot is not None
            events += _events(database, busy if busy and is_narrowed else period)
            events += _marks(database, folder, wanted)
        return Report(
            name,
            plan,
            wanted,
            period,
            total,
            groups,
            _defects(database, wanted),
            list(_subgroups(database, wanted, period.start, busy, total)) if busy else [],
            sorted(events, key=lambda event: event.time),
            _lost_before(database, wanted),
        )


def has_parts(folder: Path, period: Period) -> bool:
    with reading(folder, with_counts=True) as database:
        return _span(database, Selection(*period)) is not None


def _counts(
    database: sqlite3.Connection, columns: str, wanted: Selection, rest: str = ""
) -> list[Any]:
    query = (
        f"SELECT {columns} FROM counts WHERE {wanted.condition()} AND purpose = '' AND parts {rest}"
    )
    return database.execute(query, wanted.values).fetchall()


def _span(database: sqlite3.Connection, wanted: Selection) -> Period | None:
    """Return the minutes from the first such part to the last."""
    ends = [
        _time(row["minute"])
        for order in ("ASC", "DESC")
        for row in _counts(database, "minute", wanted, f"ORDER BY minute {order} LIMIT 1")
    ]
    return Period(ends[0], ends[1] + _MINUTE) if ends else None


def _groups(
    database: sqlite3.Connection, wanted: Selection, plan: ShiftPlan, period: Period, busy: Period
) -> Iterator[Group]:
    for shift in plan.shifts_in(busy):
        start = max(shift.start, period.start)
        end = min(shift.end, period.end)
        own = replace(wanted, start=start, end=end)
        rest = "GROUP BY job, lot ORDER BY MIN(first)"
        for job, lot, *tally in _counts(database, f"job, lot, {_TALLY}", own, rest):
            yield Group(Period(start, end), job or None, lot, Tally(*map(int, tally)))


def _defects(database: sqlite3.Connection, wanted: Selection) -> list[tuple[str, int]]:
    found = Counter[str]()
    rejected = replace(wanted, verdict="nok")
    for row in _counts(database, "label, SUM(parts) AS parts", rejected, "GROUP BY label"):
        found[row["label"] or ANOMALY] += row["parts"]
    return found.most_common()


def _subgroups(
    database: sqlite3.Connection, wanted: Selection, origin: datetime, busy: Period, total: Tally
) -> Iterator[Subgroup]:
    """Yield equal stretches of time from `origin`, where they have judged parts."""
    least = (busy.end - busy.start) / _MINUTE / _MAX_SUBGROUPS
    days = math.ceil(least / _STEPS[-1]) * _STEPS[-1]
    step = _MINUTE * next((minutes for minutes in _STEPS if minutes >= least), days)
    mean = total.reject_rate or 0
    start = origin + (busy.start - origin) // step * step
    while start < busy.end:
        period = Period(start, min(start + step, busy.end))
        (sums,) = _counts(database, _TALLY, replace(wanted, start=start, end=period.end))
        tally = Tally(*map(int, sums))
        if tally.judged:
            reach = _SIGMAS * math.sqrt(mean * (1 - mean) / tally.judged)
            yield Subgroup(period, tally, max(mean - reach, 0), min(mean + reach, 1))
        start += step


def _events(database: sqlite3.Connection, period: Period) -> Iterator[Event]:
    """Yield what happened in the period, and the alarms that lasted into it."""
    query = (
        "SELECT * FROM events WHERE time < :end "
        "AND (time >= :start OR kind = 'alarm' AND IFNULL(ended, :end) > :start)"
    )
    for row in database.execute(query, Selection(*period).values):
        ended = row["ended"] and _time(row["ended"])
        yield Event(_time(row["time"]), row["kind"], row["message"], ended, row["user"])


def _marks(database: sqlite3.Connection, folder: Path, wanted: Selection) -> Iterator[Event]:
    """Yield the marks on these parts, at each part's time. A station's lie with their datasets."""
    names = database.execute("SELECT DISTINCT json_extract(facts, '$.name') FROM models")
    folders = {folder, *(folder.parent / Path(name).name for (name,) in names if name)}
    has_image = "image_sha256 > :hash AND image_sha256 < :hash || 'g'"
    query = (
        f"SELECT time, part_id FROM parts WHERE id IN (SELECT id FROM parts WHERE {has_image} "
        f"UNION SELECT part FROM views WHERE {has_image}) AND {wanted.condition('parts')} "
        "AND purpose IS NULL ORDER BY id DESC LIMIT 1"
    )
    for mark in (mark for place in sorted(folders) for mark in Marks(place).all()):
        for time, part_id in database.execute(query, wanted.values | {"hash": mark.image.stem}):
            truth = "good" if mark.verdict == "ok" else "faulty"
            message = f"{part_id or 'A part with no id'} was marked as {truth}."
            yield Event(_time(time), "mark", message, user=mark.by)


def _lost_before(database: sqlite3.Connection, wanted: Selection) -> datetime | None:
    query = (
        "SELECT time FROM parts WHERE id > 1 AND (SELECT thinned FROM upkeep) "
        "AND id = (SELECT MIN(id) FROM parts)"
    )
    oldest = next((_time(time) for (time,) in database.execute(query)), None)
    return oldest if oldest and not (wanted.start and wanted.start >= oldest) else None


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text).replace(tzinfo=UTC)
