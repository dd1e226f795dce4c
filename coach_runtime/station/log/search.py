"""Finds parts in a log of any size, by a piece of their id and by what they were counted under."""

import sqlite3
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from coach_runtime.station.log.format import ZERO_RUNS, count_key
from coach_runtime.station.log.history import Row, reading
from coach_runtime.station.log.records import storable

PAGE_SIZE = 30
MIN_PIECE = 3  # The index holds every three characters. A shorter text must be a whole id.
_MAX_SCANNED = 300_000  # Rows that are quicker to read than to look up in the index.
_SHOWN = ("id", "time", "part_id", "verdict", "label", "job", "lot", "purpose", "image_sha256")
_SELECT = f"SELECT {', '.join(f'parts.{name}' for name in _SHOWN)}"
_HAS_PIECE = "instr(lower(parts.part_id), lower(:text))"
_NO_END = 2**62


@dataclass(frozen=True)
class Selection:
    """Which parts are wanted. None stands for any. Times count to the minute."""

    start: datetime | None = None
    end: datetime | None = None
    job: int | None = None
    lot: str | None = None
    verdict: str | None = None
    label: str | None = None

    @property
    def values(self) -> dict[str, Any]:
        times = {"start": minute_of(self.start), "end": minute_of(self.end)}
        return {name: storable(value) for name, value in vars(self).items()} | times

    def condition(self, table: str = "counts") -> str:
        """Return the SQL that picks these from `counts` or `parts`, given `values`."""
        time = "counts.minute" if table == "counts" else "parts.time"
        tests = {
            "start": f"{time} >= :start",
            "end": f"{time} < :end",
            "lot": f"{table}.lot = :lot AND {table}.lot != ''",  # The second is the index's.
            **{name: f"{table}.{name} = :{name}" for name in ("job", "verdict", "label")},
        }
        given = [test for name, test in tests.items() if getattr(self, name) is not None]
        return " AND ".join(given) or "TRUE"


def minute_of(moment: datetime | None) -> str | None:
    """Return a time as `counts` has it."""
    return moment and moment.astimezone(UTC).isoformat()[:16]  # type: ignore[return-value]


def search(
    folder: Path,
    wanted: Selection,
    text: str = "",
    only_disagreements: bool = False,
    before: int | None = None,
) -> list[Row]:
    """Return a page of the parts whose id has the text in it, newest first, from below `before`."""
    values = wanted.values | {"text": storable(text), "first": 0, "last": (before or _NO_END) - 1}
    with reading(folder) as database:
        if only_disagreements:
            others = "parts.id IN (SELECT part FROM disagreements)"
            return _page(database, wanted, values, f"{others} AND {_HAS_PIECE}" if text else others)
        if not text:
            return _by_counts(database, wanted, values)
        if len(text) < MIN_PIECE:
            return _page(database, wanted, values, "part_id = :text")
        if wanted != Selection():
            query = "SELECT TOTAL(last - first + 1), MIN(first), MAX(last) FROM counts WHERE {}"
            span, first, last = database.execute(
                query.format(wanted.condition()), values
            ).fetchone()
            if span <= _MAX_SCANNED:
                return _by_counts(database, wanted, values, _HAS_PIECE)
            values |= {"first": first, "last": min(last, values["last"])}
        return _by_index(database, wanted, values)


def _page(
    database: sqlite3.Connection, wanted: Selection, values: Row, condition: str
) -> list[Row]:
    query = (
        f"{_SELECT} FROM parts WHERE id <= :last AND {condition} AND {wanted.condition('parts')} "
        f"ORDER BY id DESC LIMIT {PAGE_SIZE}"
    )
    return list(map(dict, database.execute(query, values)))


def _by_counts(
    database: sqlite3.Connection, wanted: Selection, values: Row, condition: str = "TRUE"
) -> list[Row]:
    """Read only the rows of the minutes that have such parts."""
    key = "minute, counts.job, counts.lot, counts.verdict, counts.label, counts.purpose"
    query = (
        f"{_SELECT} FROM counts CROSS JOIN parts NOT INDEXED "  # Or SQLite indexes all rows first.
        "ON id BETWEEN first AND MIN(last, :last) "
        f"WHERE {wanted.condition()} AND first <= :last AND ({key}) = ({count_key('parts')}) "
        f"AND {condition} ORDER BY minute DESC, id DESC LIMIT {PAGE_SIZE}"
    )
    return list(map(dict, database.execute(query, values)))


def _by_index(database: sqlite3.Connection, wanted: Selection, values: Row) -> list[Row]:
    """Read the latest rows, which are not in the index yet, and then those that it names."""
    (indexed,) = database.execute("SELECT indexed FROM upkeep").fetchone()
    latest = _page(database, wanted, values, f"id > {indexed} AND {_HAS_PIECE}")
    pieces = _trigrams(values["text"])
    # One that the first and the last id both have is likely in all, and only slows the index down.
    ends = (
        database.execute(f"SELECT part_id FROM parts ORDER BY id {order} LIMIT 1").fetchone()
        for order in ("ASC", "DESC")
    )
    first, last = (_trigrams(row[0] or "") if row else set() for row in ends)
    pieces = pieces - (first & last) or pieces
    match = " AND ".join('"{}"'.format(piece.replace('"', '""')) for piece in pieces)
    query = (
        f"{_SELECT} FROM part_ids CROSS JOIN parts ON id = part_ids.rowid "
        "WHERE part_ids MATCH :match AND part_ids.rowid BETWEEN :first AND :last "
        f"AND {_HAS_PIECE} AND {wanted.condition('parts')} "
        f"ORDER BY part_ids.rowid DESC LIMIT {PAGE_SIZE - len(latest)}"
    )
    earlier = values | {"match": match, "last": min(values["last"], indexed)}
    return latest + list(map(dict, database.execute(query, earlier)))


def _trigrams(text: str) -> set[str]:
    """Return what the index has of every id that holds the text."""
    pieces = {text[start : start + MIN_PIECE] for start in range(len(text) - MIN_PIECE + 1)}
    return pieces | {mark for run, mark in ZERO_RUNS.items() if run in text}
