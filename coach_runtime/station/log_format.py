"""The tables of `log.sqlite`, and the migration from each version of them to the next."""

import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coach_runtime.errors import NewerFormat

FILE_NAME = "log.sqlite"
MAX_RESULT_BYTES = 8192
FINDINGS = ("detections", "regions")

_TO_VERSION_1 = (
    """CREATE TABLE IF NOT EXISTS parts (
        id INTEGER PRIMARY KEY, time TEXT NOT NULL, part_id TEXT, image_sha256 TEXT,
        verdict TEXT NOT NULL, score REAL, label TEXT, reason TEXT, model_version INTEGER,
        model_sha256 TEXT, milliseconds REAL, file TEXT, file_stamp TEXT, UNIQUE (file, file_stamp)
    )""",
    "CREATE INDEX IF NOT EXISTS by_part_id ON parts (part_id)",
    "CREATE INDEX IF NOT EXISTS by_image ON parts (image_sha256)",
    """CREATE TABLE IF NOT EXISTS images (
        stop INTEGER PRIMARY KEY, start INTEGER NOT NULL,
        part INTEGER NOT NULL UNIQUE, name TEXT NOT NULL
    )""",
    "CREATE TABLE IF NOT EXISTS models (sha256 TEXT PRIMARY KEY, facts TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS drift (
        id INTEGER PRIMARY KEY, time TEXT NOT NULL, model_version INTEGER, images INTEGER NOT NULL,
        drifted INTEGER NOT NULL, score REAL, message TEXT NOT NULL
    )""",
)
# `parts` is not rebuilt with AUTOINCREMENT, which would copy gigabytes and drop users' own indexes.
# `last_part` counts in its place.
_TO_VERSION_2 = (
    "ALTER TABLE parts ADD COLUMN result TEXT",
    "ALTER TABLE parts ADD COLUMN pixel_hash TEXT",
    """CREATE TABLE kept_images (
        part INTEGER PRIMARY KEY, name TEXT NOT NULL, kind TEXT NOT NULL, bytes INTEGER NOT NULL
    )""",
    "CREATE INDEX by_kind ON kept_images (kind, part)",
    "CREATE TABLE kept_bytes (kind TEXT PRIMARY KEY, bytes INTEGER NOT NULL)",
    "INSERT INTO kept_bytes VALUES ('recent', 0), ('ok', 0), ('error', 0), ('nok', 0)",
    "CREATE TABLE last_part (id INTEGER NOT NULL)",
    "INSERT INTO last_part SELECT IFNULL(MAX(id), 0) FROM parts",
    """CREATE TRIGGER part_added AFTER INSERT ON parts BEGIN
        UPDATE last_part SET id = NEW.id WHERE id < NEW.id;
    END""",
    """CREATE TRIGGER image_added AFTER INSERT ON kept_images BEGIN
        UPDATE kept_bytes SET bytes = bytes + NEW.bytes WHERE kind = NEW.kind;
        UPDATE last_part SET id = NEW.part WHERE id < NEW.part;
    END""",
    """CREATE TRIGGER image_removed AFTER DELETE ON kept_images BEGIN
        UPDATE kept_bytes SET bytes = bytes - OLD.bytes WHERE kind = OLD.kind;
    END""",
    """INSERT INTO kept_images SELECT part, name, CASE
        WHEN name LIKE '%-ok.%' THEN 'ok' WHEN name LIKE '%-nok.%' THEN 'nok' ELSE 'error'
    END, stop - start FROM images""",
    "DROP TABLE images",
    # The last that was judged under each watched path. It outlasts that part's row.
    """CREATE TABLE watched_files (
        file TEXT PRIMARY KEY, stamp TEXT NOT NULL, sha256 TEXT NOT NULL, part INTEGER NOT NULL
    )""",
    "CREATE INDEX by_part ON watched_files (part)",
    """INSERT INTO watched_files SELECT file, file_stamp, IFNULL(image_sha256, ''), MAX(id)
        FROM parts WHERE file IS NOT NULL AND file_stamp IS NOT NULL GROUP BY file""",
)
_MIGRATIONS = (_TO_VERSION_1, _TO_VERSION_2)
FORMAT_VERSION = len(_MIGRATIONS)


def read_version(database: sqlite3.Connection, path: Path) -> int:
    """The log's format version, which is 0 if it is empty. Raise NewerFormat for a later one."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise NewerFormat(path, version, FORMAT_VERSION)
    return version


def migrate(database: sqlite3.Connection) -> None:
    """Bring the log to the newest version, inside the caller's transaction."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version == 1:
        version = 0  # The first logs have no `drift`, and that step adds only what is missing.
    for statements in _MIGRATIONS[version:]:
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def storable(value: Any) -> Any:
    """Escape what SQLite cannot store: a file's name need not be UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def encode_result(answer: Mapping[str, Any]) -> str | None:
    """The task's own result as JSON of at most MAX_RESULT_BYTES, or None if there is none.

    A larger one loses its masks, and then its lowest scores, which `omitted` counts.
    """
    for name in (*FINDINGS, "probabilities"):
        if name in answer:
            return _encode_within_limit(name, answer[name])
    return None


def _encode_within_limit(name: str, found: Any) -> str:
    text = _compact({name: found})
    if len(text) <= MAX_RESULT_BYTES:
        return text
    if name in FINDINGS:
        boxes = [{key: one[key] for key in one if key != "segmentation"} for one in found]
        ranked: list[Any] = sorted(boxes, key=lambda one: -one["score"])
    else:
        ranked = sorted(found.items(), key=lambda pair: -pair[1])
    count = len(ranked)
    while len(text) > MAX_RESULT_BYTES:
        kept = ranked[:count] if name in FINDINGS else dict(ranked[:count])
        text = _compact({name: kept, "omitted": len(ranked) - count})
        count = count * MAX_RESULT_BYTES // len(text)
    return text


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
