"""Reads a server's log, while the server may be writing it."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from coach_runtime.errors import DamagedFile, InputError
from coach_runtime.station.log.format import (
    FILE_NAME,
    FORMAT_VERSION,
    STAND_IN_COUNTS,
    STAND_INS,
    read_version,
)
from coach_runtime.station.log.records import storable
from coach_runtime.storage import file_sha256

Row = dict[str, Any]

_OF_JOBS = ("job", "lot", "view", "acknowledged")
_MODELS_NAMED = "SELECT sha256 FROM models WHERE json_extract(facts, '$.name') = ?"
_LOCKED = "Another program has locked it. Close that, or try again."
_RIGHTS = "Check your rights to it and to the files beside it, or read a copy of its folder."
_NO_DAMAGE = {
    **dict.fromkeys((sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL), _LOCKED),
    **dict.fromkeys(
        (sqlite3.SQLITE_PERM, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN), _RIGHTS
    ),
    **dict.fromkeys((sqlite3.SQLITE_IOERR, sqlite3.SQLITE_FULL), "Check its disk."),
}


def find_parts(folder: Path, part_id: str, image_sha256: str | None) -> list[Row]:
    """Return the parts with that id or image, oldest first, with `model` and any kept `image`.

    A station's parts also have `views`, each with those two of its own.
    """
    query = (
        "SELECT * FROM parts WHERE part_id IN (?1, ?2) OR image_sha256 = ?3 "
        "OR id IN (SELECT part FROM views WHERE image_sha256 = ?3) ORDER BY id"
    )
    stored_id = storable(part_id)
    misread_id = stored_id.encode().decode("latin-1")  # As version 1 has an id from a header.
    with reading(folder) as database:
        rows = database.execute(query, (stored_id, misread_id, image_sha256)).fetchall()
        return [_whole_part(database, folder, dict(row)) for row in rows]


def find_part(folder: Path, id_: int) -> Row | None:
    """Return the part in that row, as `find_parts` does, with any candidate's other verdicts."""
    with reading(folder) as database:
        row = database.execute("SELECT * FROM parts WHERE id = ?", [id_]).fetchone()
        shadow = database.execute("SELECT * FROM disagreements WHERE part = ?", [id_])
        others = {"disagreements": list(map(dict, shadow))}
        return _whole_part(database, folder, dict(row)) | others if row else None


def find_image(folder: Path, sha256: str) -> tuple[Path, Row] | None:
    """Return the kept image with that hash, and the facts of the model that judged it last."""
    query = (
        "SELECT name, facts, part FROM (SELECT id AS part, '' AS view, model_sha256 FROM parts "
        "WHERE image_sha256 = ?1 UNION SELECT part, view, model_sha256 FROM views "
        "WHERE image_sha256 = ?1) JOIN kept_images USING (part, view) "
        "JOIN models ON sha256 = model_sha256 ORDER BY part DESC"
    )
    for row in _rows(folder, "parts", query, sha256):
        if path := _own_image(folder, row["name"], sha256):
            return path, json.loads(row["facts"])
    return None


def last_production_id(folder: Path) -> int | None:
    query = "SELECT id FROM parts WHERE purpose IS NULL ORDER BY id DESC LIMIT 1"
    return next((row["id"] for row in _rows(folder, "parts", query)), None)


def open_alarms(folder: Path) -> list[Row]:
    return _rows(folder, "events", "SELECT * FROM events WHERE kind = 'alarm' AND ended IS NULL")


def latest_events(folder: Path, kind: str) -> list[Row]:
    """Return the last event of that kind for each topic, oldest first."""
    query = "SELECT *, MAX(id) FROM events WHERE kind = ? GROUP BY topic ORDER BY id"
    return _rows(folder, "events", query, kind)


def stored_settings(folder: Path) -> dict[str, str]:
    return {
        row["name"]: row["value"] for row in _rows(folder, "settings", "SELECT * FROM settings")
    }


def shadow_totals(folder: Path) -> list[Row]:
    """Compare each candidate with each live model that it ran beside, the latest pair first."""
    query = """SELECT candidate, run, live, MAX(time) AS time,
            json_extract(facts, '$.name') AS name, json_extract(facts, '$.version') AS live_version,
            SUM(parts * (verdict = live_verdict)) AS same,
            SUM(parts * (verdict = 'ok' AND live_verdict != 'ok')) AS would_pass,
            SUM(parts * (verdict IN ('nok', 'error') AND live_verdict = 'ok')) AS would_reject,
            SUM(parts * (verdict || live_verdict IN ('nokerror', 'errornok'))) AS other_reason,
            SUM(parts * (verdict = 'skipped')) AS skipped
        FROM shadow_counts JOIN models ON sha256 = live
        GROUP BY candidate, live ORDER BY time DESC"""
    return _rows(folder, "shadow_counts", query)


def disagreements(folder: Path, candidate: str, last: int) -> list[Row]:
    """Return the `last` images that the candidate judged otherwise, newest first."""
    query = (
        "SELECT time, part_id, other.view, live_verdict, other.verdict, other.reason "
        "FROM disagreements AS other JOIN parts ON id = part WHERE candidate = ? "
        "ORDER BY part DESC LIMIT ?"
    )
    return _rows(folder, "disagreements", query, candidate, last)


def has_judged_with(folder: Path, name: str) -> bool:
    """Tell whether a model of that name has judged a part of this log."""
    return bool(_rows(folder, "models", f"{_MODELS_NAMED} LIMIT 1", name))


def last_time(folder: Path) -> str:
    rows = _rows(folder, "parts", "SELECT time FROM parts ORDER BY id DESC LIMIT 1")
    return str(rows[0]["time"]) if rows else ""


def first_time(folder: Path) -> str | None:
    """Return the time from which the log has every part. It may have older rejects."""
    query = "SELECT time FROM parts WHERE id >= (SELECT thinned FROM upkeep) ORDER BY id LIMIT 1"
    rows = _rows(folder, "parts", query)
    return rows[0]["time"] if rows else None


def count_parts(folder: Path) -> int:
    rows = _rows(folder, "parts", "SELECT IFNULL(MAX(id), 0) AS count FROM parts")
    return int(rows[0]["count"]) if rows else 0


def verdict_counts(folder: Path, last: int, each: int) -> list[Row]:
    """Count the `last` parts in groups of `each`, oldest first: `time`, `parts`, `nok`, `error`."""
    query = (
        "SELECT MAX(time) AS time, COUNT(*) AS parts, SUM(verdict = 'nok') AS nok, "
        "SUM(verdict = 'error') AS error FROM parts WHERE id > ?1 - ?2 AND id <= ?1 "
        "AND id >= (SELECT thinned FROM upkeep) AND purpose IS NULL "
        "GROUP BY (?1 - id) / ?3 ORDER BY MAX(id)"
    )
    return _rows(folder, "parts", query, count_parts(folder), last, each)


def drift_windows(folder: Path, last: int, model: str | None = None) -> list[Row]:
    """Return the `last` rows of drift, oldest first. A station has some for each model."""
    query = "SELECT * FROM drift WHERE model IS NULL OR model = ? ORDER BY id DESC LIMIT ?"
    return _rows(folder, "drift", query, model, last)[::-1]


def kept_images(folder: Path, model: str | None = None) -> list[Path]:
    """Return the rejected images and the lasting sample of ok ones, newest first.

    Of a station's, only those that the model of that name has judged.
    """
    # The other ok images would crowd these out of a review.
    query = (
        "SELECT name FROM kept_images AS kept JOIN parts ON kept.part = id "
        "LEFT JOIN views ON (views.part, views.view) = (id, kept.view) WHERE kind != 'recent' "
        f"AND (kept.view = '' OR views.model_sha256 IN ({_MODELS_NAMED})) ORDER BY id DESC"
    )
    rows = _rows(folder, "parts", query, model)
    paths = (folder / "images" / Path(row["name"]).name for row in rows)
    return [path for path in paths if path.exists()]


@contextmanager
def reading(folder: Path, with_counts: bool = False) -> Iterator[sqlite3.Connection]:
    """Open a log of any version. `with_counts` gives an earlier one `counts` and `events` too."""
    path = (folder / FILE_NAME).absolute()
    # A reader of a WAL log makes two files beside it, unless it is told that nothing writes.
    is_frozen = not (os.access(folder, os.W_OK) or Path(f"{path}-wal").exists())
    uri = f"{path.as_uri()}?mode=ro&immutable={int(is_frozen)}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as database:
            version = max(read_version(database, path), 1)
            counts = STAND_IN_COUNTS if with_counts and version < FORMAT_VERSION else ()
            for statement in (*STAND_INS.get(version, ()), *counts):
                database.execute(statement)
            database.row_factory = sqlite3.Row
            yield database
    except (sqlite3.Error, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF  # The rest of it adds detail.
        if fix := _NO_DAMAGE.get(code):
            raise InputError(f"Cannot read {path}: {error}. {fix}") from error
        raise DamagedFile(path, str(error), "Restore it, or move it away.") from error


def _rows(folder: Path, table: str, query: str, *values: object) -> list[Row]:
    """Run the query. Return no rows if there is no log, or it does not have that table yet."""
    if not (folder / FILE_NAME).is_file():
        return []
    with reading(folder) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall():
            return []
        return list(map(dict, database.execute(query, values)))


def _whole_part(database: sqlite3.Connection, folder: Path, part: Row) -> Row:
    own = "SELECT * FROM views WHERE part = ? ORDER BY rowid"
    views = list(map(dict, database.execute(own, [part["id"]])))
    for row in (part, *views):
        _add_details(database, folder, part["id"], row)
    if part["job"] is not None:
        part["views"] = views
    for name in ("file_stamp", "pixel_hash", "key", *(() if "views" in part else _OF_JOBS)):
        part.pop(name, None)
    return part


def _add_details(database: sqlite3.Connection, folder: Path, part: int, row: Row) -> None:
    """Give a part's or a view's row its model, its image and its result."""
    facts = "SELECT facts FROM models WHERE sha256 = ?"
    (model,) = database.execute(facts, [row["model_sha256"]]).fetchone() or ["{}"]
    kept = "SELECT name FROM kept_images WHERE part = ? AND view = ?"
    (name,) = database.execute(kept, [part, row.get("view") or ""]).fetchone() or [None]
    row["image"] = _own_image(folder, name, row["image_sha256"])
    row["model"] = json.loads(model)
    row["result"] = json.loads(row.get("result") or "null")
    row.pop("part", None)


def _own_image(folder: Path, name: str | None, sha256: str | None) -> Path | None:
    """Return the kept image, if it is that part's: version 1 used a deleted row's id again."""
    if not name:
        return None
    path = folder / "images" / Path(name).name
    try:
        return path if file_sha256(path) == sha256 else None
    except FileNotFoundError:
        return None
