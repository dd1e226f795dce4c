"""Reads a server's log, while the server may be writing it."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from coach_runtime.errors import DamagedFile, InputError
from coach_runtime.station.log_database import storable
from coach_runtime.station.log_format import FILE_NAME, STAND_INS, read_version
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
    with _reading(folder) as database:
        parts = list(map(dict, database.execute(query, (stored_id, misread_id, image_sha256))))
        for part in parts:
            own = "SELECT * FROM views WHERE part = ? ORDER BY rowid"
            views = list(map(dict, database.execute(own, [part["id"]])))
            for row in (part, *views):
                _add_details(database, folder, part["id"], row)
            if part.get("job") is not None:
                part["views"] = views
            for name in ("file_stamp", "pixel_hash", "key", *(() if "views" in part else _OF_JOBS)):
                part.pop(name, None)
    return parts


def has_judged_with(folder: Path, name: str) -> bool:
    """Tell whether a model of that name has judged a part of this log."""
    return bool(_rows(folder, "models", f"{_MODELS_NAMED} LIMIT 1", name))


def last_time(folder: Path) -> str:
    rows = _rows(folder, "parts", "SELECT time FROM parts ORDER BY id DESC LIMIT 1")
    return str(rows[0]["time"]) if rows else ""


def first_time(folder: Path) -> str | None:
    """Return when the oldest part that is still in the log was judged."""
    rows = _rows(folder, "parts", "SELECT time FROM parts ORDER BY id LIMIT 1")
    return rows[0]["time"] if rows else None


def count_parts(folder: Path) -> int:
    rows = _rows(folder, "parts", "SELECT IFNULL(MAX(id), 0) AS count FROM parts")
    return int(rows[0]["count"]) if rows else 0


def verdict_counts(folder: Path, last: int, each: int) -> list[Row]:
    """Count the `last` parts in groups of `each`, oldest first: `time`, `parts`, `nok`, `error`."""
    query = (
        "SELECT MAX(time) AS time, COUNT(*) AS parts, SUM(verdict = 'nok') AS nok, "
        "SUM(verdict = 'error') AS error FROM parts WHERE id > ?1 - ?2 AND id <= ?1 "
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
def _reading(folder: Path) -> Iterator[sqlite3.Connection]:
    path = (folder / FILE_NAME).absolute()
    # A reader of a WAL log makes two files beside it, unless it is told that nothing writes.
    is_frozen = not (os.access(folder, os.W_OK) or Path(f"{path}-wal").exists())
    uri = f"{path.as_uri()}?mode=ro&immutable={int(is_frozen)}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as database:
            for statement in STAND_INS.get(max(read_version(database, path), 1), ()):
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
    with _reading(folder) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall():
            return []
        return list(map(dict, database.execute(query, values)))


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
