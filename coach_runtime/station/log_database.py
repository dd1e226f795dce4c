"""A server's connection to `log.sqlite`. One thread at a time may use it, and failures raise."""

import json
import os
import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from coach_runtime.station.kept_images import KeptImages
from coach_runtime.station.log_format import FORMAT_VERSION, migrate, read_version, storable

PART_COLUMNS = (
    *("time", "part_id", "image_sha256", "verdict", "score", "label", "reason", "result"),
    *("model_version", "model_sha256", "milliseconds", "file", "file_stamp", "pixel_hash"),
)
DRIFT_COLUMNS = ("time", "model_version", "images", "drifted", "score", "message")
_BUSY_SECONDS = 1
_MAX_REMOVED = 1000  # Rows in one transaction, which parts have to wait for.


@dataclass(frozen=True)
class Record:
    """All that the database is told of one part."""

    part: Mapping[str, Any]  # By PART_COLUMNS.
    model: Mapping[str, Any]
    drift: Mapping[str, Any] | None = None  # By DRIFT_COLUMNS, if the part ends a window.
    is_in_folder: bool = False  # Whether the watched folder still has this version of the file.


class JudgedFile(NamedTuple):
    stamp: str
    sha256: str  # Empty if the file was empty, or was not read.


class LogDatabase:
    def __init__(self, path: Path, images: KeptImages) -> None:
        """Open the log, and make or migrate its tables."""
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._model: str | None = None  # The last one whose facts were written.
        self.connection = sqlite3.connect(
            path, _BUSY_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False
        )
        try:
            self._prepare(images)
            self._identity = self._find_identity()
        except BaseException:
            self.connection.close()
            raise

    def _prepare(self, images: KeptImages) -> None:
        version = read_version(self.connection, self._path)
        # A commit then waits for no disk. A power cut can lose the last ones, but not the log.
        self.connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
        if version == FORMAT_VERSION:
            return
        with self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            migrate(self.connection)
            if version == 0:
                images.adopt(self.connection)

    @property
    def is_in_place(self) -> bool:
        """Whether the open files still have their names. SQLite goes on writing to deleted ones."""
        try:
            return self._find_identity() == self._identity
        except FileNotFoundError:
            return False

    def _find_identity(self) -> list[tuple[int, int]]:
        statuses = (Path(f"{self._path}{ending}").stat() for ending in ("", "-wal"))
        return [(status.st_dev, status.st_ino) for status in statuses]

    def close(self) -> None:
        self.connection.close()

    def abandon(self) -> None:
        """Close a log that was moved or deleted, leaving its latest rows in the moved file."""
        with suppress(sqlite3.Error):
            self.connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self.close()

    def add(self, record: Record) -> int | None:
        """Write a part's rows. Return its id, or None if another server judged that file first."""
        part, model = record.part, record.model
        names, places = ", ".join(PART_COLUMNS), ", ".join("?" * len(PART_COLUMNS))
        query = (
            f"INSERT INTO parts (id, {names}) VALUES ((SELECT id + 1 FROM last_part), {places}) "
            "ON CONFLICT (file, file_stamp) DO NOTHING"
        )
        with self.connection as database:
            if self._model != model["sha256"]:
                facts = model["sha256"], json.dumps(model)
                database.execute("INSERT OR IGNORE INTO models VALUES (?, ?)", facts)
            added = database.execute(query, [storable(part[name]) for name in PART_COLUMNS])
            if record.drift:
                self._add_drift(record.drift)
            if record.is_in_folder:
                judged = JudgedFile(part["file_stamp"], part["image_sha256"] or "")
                self._put_file(part["file"], judged)
        self._model = model["sha256"]
        return added.lastrowid if added.rowcount else None

    def _add_drift(self, row: Mapping[str, Any]) -> None:
        names, places = ", ".join(DRIFT_COLUMNS), ", ".join("?" * len(DRIFT_COLUMNS))
        values = [row[name] for name in DRIFT_COLUMNS]
        self.connection.execute(f"INSERT INTO drift ({names}) VALUES ({places})", values)

    def find_file(self, file: str) -> JudgedFile | None:
        query = "SELECT stamp, sha256 FROM watched_files WHERE file = ?"
        rows = self.connection.execute(query, [storable(file)]).fetchall()
        return JudgedFile(*rows[0]) if rows else None

    def put_file(self, file: str, judged: JudgedFile) -> None:
        with self.connection:
            self._put_file(file, judged)

    def _put_file(self, file: str, judged: JudgedFile) -> None:
        query = "INSERT OR REPLACE INTO watched_files SELECT ?, ?, ?, id FROM last_part"
        self.connection.execute(query, (storable(file), *judged))

    def latest_frames(self, count: int) -> list[tuple[str, str | None]]:
        """Of the last rows, oldest first: the pixels' hash, and the id that may send them again."""
        query = (
            "SELECT pixel_hash, CASE WHEN verdict != 'error' AND file IS NULL THEN part_id END "
            "FROM parts ORDER BY id DESC LIMIT ?"
        )
        rows = self.connection.execute(query, [count]).fetchall()
        return [row for row in reversed(rows) if row[0]]

    def remove_oldest(self, max_bytes: int) -> bool:
        """If the log is over that size, remove its oldest rows, up to 1%. Return whether it did."""
        pages, free, page_size = (
            self.connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        if (pages - free) * page_size <= max_bytes:
            return False
        ends = "SELECT (SELECT MIN(id) FROM parts), (SELECT MAX(id) FROM parts)"
        first, last = self.connection.execute(ends).fetchone()
        if first == last:
            return False
        first_kept = first + min(1 + (last - first) // 100, _MAX_REMOVED)
        with self.connection as database:
            database.execute("DELETE FROM parts WHERE id < ?", [first_kept])
            database.execute(
                "DELETE FROM drift WHERE id IN (SELECT id FROM drift ORDER BY id LIMIT ?) "
                "AND time < (SELECT time FROM parts ORDER BY id LIMIT 1)",
                [_MAX_REMOVED],
            )
            self._forget_files(first_kept)
        return True

    def _forget_files(self, first_kept: int) -> None:
        """Of the files whose rows are gone, remember only those that a restart would find."""
        query = "SELECT file, stamp, sha256 FROM watched_files WHERE part < ?"
        for file, *judged in self.connection.execute(query, [first_kept]).fetchall():
            is_escaped = "\\udc" in file  # Then the file has another name, which is not UTF-8.
            if is_escaped or os.path.exists(file):  # noqa: PTH110 (it never raises)
                self._put_file(file, JudgedFile(*judged))
            else:
                self.connection.execute("DELETE FROM watched_files WHERE file = ?", [file])
