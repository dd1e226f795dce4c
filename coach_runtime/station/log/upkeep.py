"""The work that no part waits for: indexing the parts' ids, and keeping the rows under the cap."""

import os
import sqlite3

from coach_runtime.station.log.format import INDEXED_ID

_INDEXED_AT_ONCE = 200  # The index is quicker to add to in batches. Searches read the rest.
_MAX_REMOVED = 200  # Rows in one transaction, which parts have to wait for.
_MIN_SPARE = 10**6  # A tenth of the cap is for the journal, and for rows that come meanwhile.
_REJECTS_SHARE = 0.8  # Of the rows, the most that old rejects may take from the latest parts.


def id_range(database: sqlite3.Connection) -> tuple[int, int]:
    query = "SELECT (SELECT MIN(id) FROM parts), (SELECT MAX(id) FROM parts)"
    first, last = database.execute(query).fetchone()
    return first or 0, last or 0


def index_part_ids(database: sqlite3.Connection) -> None:
    """Add the latest parts' ids to the index that finds any piece of one."""
    (indexed,) = database.execute("SELECT indexed FROM upkeep").fetchone()
    if id_range(database)[1] < indexed + _INDEXED_AT_ONCE:
        return
    with database:
        database.execute(
            f"INSERT INTO part_ids (rowid, part_id) SELECT id, {INDEXED_ID} FROM parts "
            "WHERE id > (SELECT indexed FROM upkeep) AND part_id IS NOT NULL ORDER BY id"
        )
        database.execute("UPDATE upkeep SET indexed = (SELECT id FROM last_part)")


def remove_oldest(database: sqlite3.Connection, cap: int) -> bool:
    """Remove some old rows if the log is near its cap, rejects last. Return whether it was."""
    pages, free, page_size = (
        database.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    if (pages - free) * page_size <= cap - max(cap / 10, min(cap / 3, _MIN_SPARE)):
        return False
    with database:
        database.execute("BEGIN IMMEDIATE")  # Another server may be at it too.
        first, last = id_range(database)
        if first == last:
            return False
        thinned, rejects = database.execute("SELECT thinned, rejects FROM upkeep").fetchone()
        if thinned <= first:
            thinned, rejects = first, 0
        latest = last - thinned
        count = min(1 + (latest + rejects) // 100, _MAX_REMOVED)
        if latest and rejects <= _REJECTS_SHARE * (latest + rejects):
            end = min(thinned + count, last)
            _remove(database, thinned, end, "(verdict != 'nok' OR purpose IS NOT NULL)")
            left = "SELECT COUNT(*) FROM parts WHERE id >= ? AND id < ?"
            rejects += database.execute(left, (thinned, end)).fetchone()[0]
            thinned = end
        else:
            oldest = "SELECT MAX(id) FROM (SELECT id FROM parts WHERE id < ? ORDER BY id LIMIT ?)"
            (end,) = database.execute(oldest, (thinned, count)).fetchone()
            rejects -= _remove(database, first, end + 1, "TRUE")
        database.execute("UPDATE upkeep SET thinned = ?, rejects = ?", (thinned, rejects))
        _remove_what_is_older(database)
        _forget_files(database, thinned)
    return True


def _remove(database: sqlite3.Connection, start: int, end: int, condition: str) -> int:
    rows = f"FROM parts WHERE id >= ? AND id < ? AND {condition}"
    database.execute(
        f"INSERT INTO part_ids (part_ids, rowid, part_id) SELECT 'delete', id, {INDEXED_ID} "
        f"{rows} AND id <= (SELECT indexed FROM upkeep) AND part_id IS NOT NULL",
        (start, end),
    )
    return database.execute(f"DELETE {rows}", (start, end)).rowcount


def _remove_what_is_older(database: sqlite3.Connection) -> None:
    """Remove the counts, drift and events from before the oldest row."""
    (time,) = database.execute("SELECT time FROM parts ORDER BY id LIMIT 1").fetchone()
    database.execute("DELETE FROM counts WHERE minute < substr(?, 1, 16)", [time])
    database.execute(
        "DELETE FROM drift WHERE id IN (SELECT id FROM drift ORDER BY id LIMIT ?) AND time < ?",
        (_MAX_REMOVED, time),
    )
    # A restart needs the alarms that last, and the latest check with samples.
    database.execute(
        "DELETE FROM events WHERE time < ?1 AND (ended < ?1 OR kind != 'alarm' AND id NOT IN "
        "(SELECT MAX(id) FROM events WHERE kind != 'alarm' GROUP BY kind, topic))",
        [time],
    )


def _forget_files(database: sqlite3.Connection, before: int) -> None:
    """Forget the watched files of the parts before that id, except those that a restart finds."""
    query = "SELECT file FROM watched_files WHERE part < ?"
    for (file,) in database.execute(query, [before]).fetchall():
        is_escaped = "\\udc" in file  # Then the file has another name, which is not UTF-8.
        if is_escaped or os.path.exists(file):  # noqa: PTH110 (it never raises)
            renew = "UPDATE watched_files SET part = (SELECT id FROM last_part) WHERE file = ?"
            database.execute(renew, [file])
        else:
            database.execute("DELETE FROM watched_files WHERE file = ?", [file])
