"""What a server writes to `log.sqlite` and `images/`."""

import json
import math
import re
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from coach_runtime.models.folder import log
from coach_runtime.mounts import is_on_network
from coach_runtime.station.log import upkeep
from coach_runtime.station.log.format import FILE_NAME, FORMAT_VERSION, migrate, read_version
from coach_runtime.station.log.records import (
    DRIFT_COLUMNS,
    EVENT_COLUMNS,
    PART_COLUMNS,
    VIEW_COLUMNS,
    Record,
    pick,
    storable,
)

# Of a kept image. `ok` is the lasting sample of ok images, and `recent` is all the others.
Kind = Literal["recent", "ok", "error", "nok"]

_ADD_PART = (
    f"INSERT INTO parts (id, {', '.join(PART_COLUMNS)}) "
    f"VALUES ((SELECT id + 1 FROM last_part), :{', :'.join(PART_COLUMNS)}) "
    "ON CONFLICT (file, file_stamp) DO NOTHING"
)
_ADD_VIEW = (
    f"INSERT OR REPLACE INTO views (part, {', '.join(VIEW_COLUMNS)}) "
    f"VALUES (:part, :{', :'.join(VIEW_COLUMNS)})"
)
_ADD_DRIFT = f"INSERT INTO drift ({', '.join(DRIFT_COLUMNS)}) VALUES (:{', :'.join(DRIFT_COLUMNS)})"
_PUT_EVENT = (
    f"INSERT OR REPLACE INTO events ({', '.join(EVENT_COLUMNS)}) "
    f"VALUES (:{', :'.join(EVENT_COLUMNS)})"
)
_COUNT_SHADOW = (
    "INSERT INTO shadow_counts VALUES (:candidate, :live, :live_verdict, :verdict, 1, :time, "
    ":run) "
    "ON CONFLICT (candidate, live, live_verdict, verdict) "
    "DO UPDATE SET parts = parts + 1, time = :time"
)
_BUSY_SECONDS = 1
_WAL_SHARE, _MAX_WAL_PAGES = 0.04, 1000  # Of the cap on rows.
_MANY_ROWS = 200_000  # So many take seconds to migrate.
_OK_SHARE = 0.2  # Of the cap on images. What these two leave is for nok.
_ERROR_SHARE = 0.05
_BLOCK = 4096  # The least that a file takes of a disk.


@dataclass(frozen=True)
class Retention:
    log_bytes: int
    image_bytes: int
    keep_every: int  # One ok image in so many outlasts the others. With 0, none is kept.


class KeptImage(NamedTuple):
    view: str
    content: bytes
    suffix: str


class JudgedFile(NamedTuple):
    stamp: str
    sha256: str  # Empty if the file was empty, or was not read.


class LogDatabase:
    """One thread at a time may use it, and failures raise."""

    def __init__(self, folder: Path, retention: Retention) -> None:
        """Open the log, and make or migrate its tables."""
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / FILE_NAME
        self._images = folder / "images"
        self._retention = retention
        self._models: set[str] = set()  # Those that are known to have their row.
        self._has_wal = not is_on_network(folder)
        self._connection = sqlite3.connect(
            self._path, _BUSY_SECONDS, isolation_level="IMMEDIATE", check_same_thread=False
        )
        try:
            self._prepare()
            self._identity = self._find_identity()
        except BaseException:
            self._connection.close()
            raise

    @property
    def is_in_place(self) -> bool:
        """Whether the open files still have their names. SQLite goes on writing to deleted ones."""
        try:
            return self._find_identity() == self._identity
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self._connection.close()

    def abandon(self) -> None:
        """Close a log that was moved or deleted, leaving its latest rows in the moved file."""
        with suppress(sqlite3.Error):
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self.close()

    def add(self, record: Record) -> int | None:
        """Write a part's rows. Return its id, or None if another server judged that file first."""
        with self._connection as database:
            new_models = [one for one in record.models if one["sha256"] not in self._models]
            for model in new_models:
                facts = model["sha256"], json.dumps(model)
                database.execute("INSERT OR IGNORE INTO models VALUES (?, ?)", facts)
            id_ = self._change_part(record.part) or self._add_part(record)
            for view in record.views if id_ else ():
                database.execute(_ADD_VIEW, pick(VIEW_COLUMNS, view) | {"part": id_})
            for window in record.drift:
                database.execute(_ADD_DRIFT, window)
            for event in record.events:
                database.execute(_PUT_EVENT, pick(EVENT_COLUMNS, event))
            for setting in record.settings.items():
                database.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", setting)
            for comparison in record.shadow:
                self._add_comparison(comparison)
        self._models.update(model["sha256"] for model in new_models)
        return id_

    def add_images(self, part: int, kind: Kind, images: Sequence[KeptImage]) -> None:
        """Keep a part's images, and remove others until all fit under the cap."""
        if sum(_size_on_disk(len(one.content)) for one in images) > self._retention.image_bytes:
            return
        stem = f"{part}-{'ok' if kind == 'recent' else kind}"
        paths = [
            self._images / f"{stem}{f'-{number}' if number else ''}{image.suffix}"
            for number, image in enumerate(images)
        ]
        # Listed before they are written, so that a killed server leaves none outside the cap.
        with self._connection:
            for path, image in zip(paths, images, strict=True):
                self._list_image(part, path.name, kind, len(image.content), image.view)
            removed = self._remove_images()
        if part in removed:
            return
        self._images.mkdir(exist_ok=True)
        for path, image in zip(paths, images, strict=True):
            try:
                path.write_bytes(image.content)
            except OSError:
                path.unlink(missing_ok=True)
                raise

    def find_file(self, file: str) -> JudgedFile | None:
        query = "SELECT stamp, sha256 FROM watched_files WHERE file = ?"
        rows = self._connection.execute(query, [storable(file)]).fetchall()
        return JudgedFile(*rows[0]) if rows else None

    def put_file(self, file: str, judged: JudgedFile) -> None:
        with self._connection:
            self._put_file(file, *judged)

    def latest_frames(self, count: int) -> list[tuple[str, str | None]]:
        """Return the last rows' pixel hashes, oldest first, with the id that may repeat each."""
        query = (
            "SELECT pixel_hash, CASE WHEN verdict != 'error' AND file IS NULL THEN part_id END "
            "FROM parts ORDER BY id DESC LIMIT ?"
        )
        rows = self._connection.execute(query, [count]).fetchall()
        return [row for row in reversed(rows) if row[0]]

    def remove_oldest(self) -> bool:
        """Remove some old rows if the log is near its cap. Return whether it did."""
        return upkeep.remove_oldest(self._connection, self._retention.log_bytes)

    def index_part_ids(self) -> None:
        upkeep.index_part_ids(self._connection)

    def _add_comparison(self, fields: Mapping[str, Any]) -> None:
        """Count a candidate's verdict. If it differs, keep it, and let its image last."""
        database = self._connection
        database.execute(_COUNT_SHADOW, fields)
        if fields["verdict"] in (fields["live_verdict"], "skipped"):
            return
        query = "SELECT MAX(id) FROM parts WHERE image_sha256 = :image_sha256 AND time = :time"
        (part,) = database.execute(query, fields).fetchone()
        if not part:
            return
        values = pick(("view", "candidate", "live_verdict", "verdict", "reason"), fields).values()
        database.execute(
            "INSERT OR IGNORE INTO disagreements VALUES (?,?,?,?,?,?)", [part, *values]
        )
        recent = "FROM kept_images WHERE part = ? AND kind = 'recent'"
        images = database.execute(f"SELECT name, bytes, view {recent}", [part]).fetchall()
        database.execute(f"DELETE {recent}", [part])
        for name, size, view in images:
            self._list_image(part, name, "ok", size, view)

    def _change_part(self, fields: Mapping[str, Any]) -> int | None:
        """Return the id of the row that has the same key, if there is one."""
        query = "SELECT id FROM parts WHERE key = ?"
        row = fields.get("key") and self._connection.execute(query, [fields["key"]]).fetchone()
        if not row:
            return None
        changes = ", ".join(f"{name} = :{name}" for name in PART_COLUMNS if name in fields)
        values = pick(PART_COLUMNS, fields) | {"id": row[0]}
        self._connection.execute(f"UPDATE parts SET {changes} WHERE id = :id", values)
        return int(row[0])

    def _add_part(self, record: Record) -> int | None:
        if "verdict" not in record.part:  # An acknowledgement, whose row is gone.
            return None
        part = pick(PART_COLUMNS, record.part)
        added = self._connection.execute(_ADD_PART, part)
        if record.is_in_folder:
            self._put_file(part["file"], part["file_stamp"], part["image_sha256"] or "")
        return added.lastrowid if added.rowcount else None

    def _prepare(self) -> None:
        version = read_version(self._connection, self._path)
        # With WAL a commit waits for no disk, and a power cut can lose only the last ones. But its
        # readers share the writer's memory, so those on other hosts would get damaged rows.
        mode = "WAL" if self._has_wal else "TRUNCATE"
        pages = min(math.ceil(_WAL_SHARE * self._retention.log_bytes / _BLOCK), _MAX_WAL_PAGES)
        self._connection.executescript(
            f"PRAGMA journal_mode = {mode}; PRAGMA synchronous = NORMAL; "
            f"PRAGMA wal_autocheckpoint = {pages}; PRAGMA journal_size_limit = {pages * _BLOCK};"
        )
        if version != FORMAT_VERSION:
            self._migrate(version)
        self.index_part_ids()

    def _migrate(self, version: int) -> None:
        if version and upkeep.id_range(self._connection)[1] > _MANY_ROWS:
            log.warning("Upgrading %s. A million rows take about ten seconds.", self._path)
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            migrate(self._connection)
            if version == 0:
                self._adopt_images()

    def _find_identity(self) -> list[tuple[int, int]]:
        endings = ("", "-wal") if self._has_wal else ("",)
        statuses = (Path(f"{self._path}{ending}").stat() for ending in endings)
        return [(status.st_dev, status.st_ino) for status in statuses]

    def _put_file(self, file: str, stamp: str, sha256: str) -> None:
        query = "INSERT OR REPLACE INTO watched_files SELECT ?, ?, ?, id FROM last_part"
        self._connection.execute(query, (storable(file), stamp, sha256))

    def _list_image(self, part: int, name: str, kind: str, size: int, view: str) -> None:
        query = "INSERT OR IGNORE INTO kept_images VALUES (?, ?, ?, ?, ?)"
        self._connection.execute(query, (part, name, kind, _size_on_disk(size), view))

    def _adopt_images(self) -> None:
        """List the images that a deleted log left, so that they count and keep their ids."""
        for path in self._images.glob("*"):
            if match := re.fullmatch(r"(\d{1,18})-(ok|nok|error)((?:-\d+)?)\.\w+", path.name):
                self._list_image(int(match[1]), path.name, match[2], path.stat().st_size, match[3])

    def _remove_images(self) -> set[int]:
        """Remove the oldest of whichever kind is over its share. Return their parts."""
        removed = set[int]()
        query = (
            "SELECT part, name FROM kept_images "
            "WHERE part = (SELECT MIN(part) FROM kept_images WHERE kind = ?)"
        )
        while kind := self._kind_to_remove():
            for part, name in self._connection.execute(query, [kind]).fetchall():
                (self._images / Path(name).name).unlink(missing_ok=True)
                self._connection.execute("DELETE FROM kept_images WHERE part = ?", [part])
                removed.add(part)
        return removed

    def _kind_to_remove(self) -> Kind | None:
        cap = self._retention.image_bytes
        used = dict(self._connection.execute("SELECT kind, bytes FROM kept_bytes"))
        if sum(used.values()) <= cap:
            return None
        if used["recent"] + used["ok"] > _OK_SHARE * cap:
            return "recent" if used["recent"] >= used["ok"] else "ok"
        return "error" if used["error"] > _ERROR_SHARE * cap else "nok"


def _size_on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK) * _BLOCK
