"""The record of every part: `log.sqlite`, and the images that are kept beside it."""

import json
import sqlite3
import threading
import time
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from coach_pipeline.contract.errors import ModelError, NewerFormat
from coach_pipeline.runtime.model_folder import log

FILE_NAME = "log.sqlite"
FORMAT_VERSION = 1
# `start` and `stop` count the bytes of all images ever kept, so the size cap needs no sum.
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS parts (
    id INTEGER PRIMARY KEY, time TEXT NOT NULL, part_id TEXT, image_sha256 TEXT,
    verdict TEXT NOT NULL, score REAL, label TEXT, reason TEXT, model_version INTEGER,
    model_sha256 TEXT, milliseconds REAL, file TEXT, file_stamp TEXT, UNIQUE (file, file_stamp)
);
CREATE INDEX IF NOT EXISTS by_part_id ON parts (part_id);
CREATE INDEX IF NOT EXISTS by_image ON parts (image_sha256);
CREATE TABLE IF NOT EXISTS images (
    stop INTEGER PRIMARY KEY, start INTEGER NOT NULL,
    part INTEGER NOT NULL UNIQUE, name TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS models (sha256 TEXT PRIMARY KEY, facts TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS drift (
    id INTEGER PRIMARY KEY, time TEXT NOT NULL, model_version INTEGER, images INTEGER NOT NULL,
    drifted INTEGER NOT NULL, score REAL, message TEXT NOT NULL
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_COLUMNS = (
    "time part_id image_sha256 verdict score label reason model_version model_sha256 "
    "milliseconds file file_stamp"
)
_INSERT = (
    f"INSERT INTO parts ({_COLUMNS.replace(' ', ', ')}) VALUES (:{_COLUMNS.replace(' ', ', :')})"
)
_BLOCK = 4096  # The least that a file takes of a disk.
_BUSY_SECONDS, _RETRY_SECONDS, _REPEAT_SECONDS = 1, 1, 60
_FAILURES = (OSError, sqlite3.Error, ModelError)


class PartLog:
    """Safe from threads, and from several servers. Writing to it never raises."""

    def __init__(self, folder: Path, max_bytes: int, keep_every: int) -> None:
        self.folder, self._max_bytes, self._keep_every = folder, max_bytes, keep_every
        self.error: str | None = None  # Why the last write failed.
        self._lock, self._passed = threading.Lock(), count()
        self._database: sqlite3.Connection | None = None
        self._model: str | None = None  # The last one whose facts were written.
        self._failed_at = self._said_at = float("-inf")
        self.has_file("", "")  # So that a log that cannot be opened is heard of at the start.

    def add(
        self,
        row: Mapping[str, Any],
        model: Mapping[str, Any],
        image: bytes,
        suffix: str,
        is_novel: bool = False,
    ) -> bool:
        """Whether the row was written. Once it is, it outlives a killed server."""
        with self._lock:
            if time.monotonic() < self._failed_at + _RETRY_SECONDS:
                return False
            values = {name: storable(row.get(name)) for name in _COLUMNS.split()}
            try:
                with self._open() as database:
                    if self._model != model["sha256"]:
                        facts = model["sha256"], json.dumps(model)
                        database.execute("INSERT OR IGNORE INTO models VALUES (?, ?)", facts)
                    part = database.execute(_INSERT, values).lastrowid
            except sqlite3.IntegrityError:
                return True  # Another server that watches the same folder was first.
            except _FAILURES as error:
                self._fail("Parts are NOT being logged", error)
                return False
            self._model, self.error = model["sha256"], None
            if image and self._is_kept(row["verdict"], is_novel):
                try:
                    self._keep(part, f"{part}-{row['verdict']}{suffix}", image)
                except _FAILURES as error:
                    self._say("Images are NOT being kept", error)
            return True

    def add_drift(self, row: Mapping[str, Any]) -> None:
        names = "time, model_version, images, drifted, score, message"
        with self._lock:
            try:
                with self._open() as database:
                    query = f"INSERT INTO drift ({names}) VALUES (:{names.replace(', ', ', :')})"
                    database.execute(query, dict(row))
            except _FAILURES as error:
                self._fail("Parts are NOT being logged", error)

    def has_file(self, file: str, stamp: str) -> bool:
        with self._lock:
            try:
                query = "SELECT 1 FROM parts WHERE file = ? AND file_stamp = ?"
                return bool(self._open().execute(query, (storable(file), stamp)).fetchall())
            except _FAILURES as error:
                self._fail("Parts are NOT being logged", error)
                return False

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
                self._database = None

    def _open(self) -> sqlite3.Connection:
        if not self._database:
            (self.folder / "images").mkdir(parents=True, exist_ok=True)
            path = self.folder / FILE_NAME
            self._database = sqlite3.connect(path, _BUSY_SECONDS, check_same_thread=False)
            require_known_version(self._database, path)
            # A commit then waits for no disk. A power cut can lose the last ones, but not the log.
            self._database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
            self._database.executescript(_SCHEMA)
        return self._database

    def _is_kept(self, verdict: str, is_novel: bool) -> bool:
        every = self._keep_every
        return verdict != "ok" or (every > 0 and (next(self._passed) % every == 0 or is_novel))

    def _keep(self, part: int | None, name: str, image: bytes) -> None:
        """The oldest make room. Each is listed before it is written, so none is ever left over."""
        if (size := -(-len(image) // _BLOCK) * _BLOCK) > self._max_bytes:
            return
        with self._open() as database:
            stop = database.execute(
                "INSERT INTO images SELECT IFNULL(MAX(stop), 0) + ?, IFNULL(MAX(stop), 0), ?, ? "
                "FROM images",
                (size, part, name),
            ).lastrowid
            oldest = (stop or 0) - self._max_bytes
            too_old = (
                "FROM images WHERE stop <= (SELECT start FROM images WHERE stop > ?1 AND "
                "start >= ?1 ORDER BY stop LIMIT 1)"
            )
            for (old,) in database.execute(f"SELECT name {too_old}", [oldest]).fetchall():
                (self.folder / "images" / Path(old).name).unlink(missing_ok=True)
            database.execute(f"DELETE {too_old}", [oldest])
        path = self.folder / "images" / name
        try:
            path.write_bytes(image)
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def _fail(self, what: str, error: Exception) -> None:
        if self._database:
            self._database.close()
        self._database, self._model, self._failed_at = None, None, time.monotonic()
        self._say(what, error)

    def _say(self, what: str, error: Exception) -> None:
        self.error = f"{what} in {self.folder}: {error}. Free some space, or check the folder."
        if time.monotonic() > self._said_at + _REPEAT_SECONDS:
            self._said_at = time.monotonic()
            log.error(self.error)


def require_known_version(database: sqlite3.Connection, path: Path) -> None:
    ((version,),) = database.execute("PRAGMA user_version")
    if version > FORMAT_VERSION:
        raise NewerFormat(path, version, FORMAT_VERSION)


def storable(value: Any) -> Any:
    """A file's name need not be UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
