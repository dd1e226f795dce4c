"""What a server writes to `log.sqlite` and `images/`, and what it removes at their caps."""

import json
import math
import os
import re
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from coach_runtime.mounts import is_on_network
from coach_runtime.station.log_format import FILE_NAME, FORMAT_VERSION, migrate, read_version
from coach_runtime.station.parts import Answer, JudgedPart, JudgedView
from coach_runtime.verdicts.drift import Drift

# Of a kept image. `ok` is the lasting sample of ok images, and `recent` is all the others.
Kind = Literal["recent", "ok", "error", "nok"]

PART_COLUMNS = (
    *("time", "part_id", "image_sha256", "verdict", "score", "label", "reason", "result"),
    *("model_version", "model_sha256", "milliseconds", "file", "file_stamp", "pixel_hash"),
    *("job", "lot", "view", "acknowledged", "key"),
)
_VIEW_COLUMNS = (
    *("view", "verdict", "score", "label", "reason", "result", "image_sha256"),
    *("model_version", "model_sha256"),
)
MAX_RESULT_BYTES = 8192
_DRIFT_COLUMNS = ("time", "model_version", "images", "drifted", "score", "message", "model")
_FINDINGS = ("regions", "detections")  # Of a verdict with both, the regions decided.
_ADD_PART = (
    f"INSERT INTO parts (id, {', '.join(PART_COLUMNS)}) "
    f"VALUES ((SELECT id + 1 FROM last_part), :{', :'.join(PART_COLUMNS)}) "
    "ON CONFLICT (file, file_stamp) DO NOTHING"
)
_ADD_VIEW = (
    f"INSERT OR REPLACE INTO views (part, {', '.join(_VIEW_COLUMNS)}) "
    f"VALUES (:part, :{', :'.join(_VIEW_COLUMNS)})"
)
_ADD_DRIFT = (
    f"INSERT INTO drift ({', '.join(_DRIFT_COLUMNS)}) VALUES (:{', :'.join(_DRIFT_COLUMNS)})"
)
_BUSY_SECONDS = 1
_MAX_REMOVED = 1000  # Rows in one transaction, which parts have to wait for.
_OK_SHARE = 0.2  # Of the cap on images. What these two leave is for nok.
_ERROR_SHARE = 0.05
_BLOCK = 4096  # The least that a file takes of a disk.


@dataclass(frozen=True)
class Retention:
    log_bytes: int
    image_bytes: int
    keep_every: int  # One ok image in so many outlasts the others. With 0, none is kept.


@dataclass(frozen=True)
class Record:
    """All that the database is told of one part. `waiting-*.json` holds these."""

    part: Mapping[str, Any]  # By column. If a row has its `key`, those columns of it change.
    models: Sequence[Mapping[str, Any]] = ()
    views: Sequence[Mapping[str, Any]] = ()  # By column, at a station with jobs.
    drift: Sequence[Mapping[str, Any]] = ()  # By column, for each window that the part ends.
    is_in_folder: bool = False  # Whether the watched folder still has this version of the file.

    @classmethod
    def of_verdict(cls, part: JudgedPart) -> Self:
        """Return only what must be in the log before the verdict is given."""
        return cls(part.brief() | {"key": part.key}, [view.loaded.facts for view in part.views])

    @classmethod
    def of(
        cls, part: JudgedPart, answer: Answer, drifts: Sequence[tuple[JudgedView, Drift]]
    ) -> Self:
        """Return it all: the part's answer, where its image came from, and the windows it ends."""
        source = vars(part.views[0].incoming) if part.job is None else {}
        fields = source | answer | {"result": encode_result(answer), "key": part.key}
        views = [
            _pick(_VIEW_COLUMNS, own | {"view": name, "result": encode_result(own)})
            for name, own in answer.get("views", {}).items()
        ]
        windows = [
            {"time": part.time, "model_version": view.loaded.model.version, **drift.to_dict()}
            | {"model": None if part.job is None else view.loaded.facts["name"]}
            for view, drift in drifts
        ]
        return cls(
            {name: fields[name] for name in PART_COLUMNS if name in fields},
            [view.loaded.facts for view in part.views],
            views,
            [_pick(_DRIFT_COLUMNS, window) for window in windows],
            source.get("is_in_folder", False),
        )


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
                database.execute(_ADD_VIEW, _pick(_VIEW_COLUMNS, view) | {"part": id_})
            database.executemany(_ADD_DRIFT, record.drift)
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
        """Remove the oldest rows, up to 1%, if the log is over its cap. Return whether it did."""
        pages, free, page_size = (
            self._connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        if (pages - free) * page_size <= self._retention.log_bytes:
            return False
        ends = "SELECT (SELECT MIN(id) FROM parts), (SELECT MAX(id) FROM parts)"
        first, last = self._connection.execute(ends).fetchone()
        if first == last:
            return False
        first_kept = first + min(1 + (last - first) // 100, _MAX_REMOVED)
        with self._connection as database:
            database.execute("DELETE FROM parts WHERE id < ?", [first_kept])
            database.execute(
                "DELETE FROM drift WHERE id IN (SELECT id FROM drift ORDER BY id LIMIT ?) "
                "AND time < (SELECT time FROM parts ORDER BY id LIMIT 1)",
                [_MAX_REMOVED],
            )
            self._forget_files(first_kept)
        return True

    def _change_part(self, fields: Mapping[str, Any]) -> int | None:
        """Return the id of the row that has the same key, if there is one."""
        query = "SELECT id FROM parts WHERE key = ?"
        row = fields.get("key") and self._connection.execute(query, [fields["key"]]).fetchone()
        if not row:
            return None
        changes = ", ".join(f"{name} = :{name}" for name in PART_COLUMNS if name in fields)
        values = _pick(PART_COLUMNS, fields) | {"id": row[0]}
        self._connection.execute(f"UPDATE parts SET {changes} WHERE id = :id", values)
        return int(row[0])

    def _add_part(self, record: Record) -> int | None:
        if "verdict" not in record.part:  # An acknowledgement, whose row is gone.
            return None
        part = _pick(PART_COLUMNS, record.part)
        added = self._connection.execute(_ADD_PART, part)
        if record.is_in_folder:
            self._put_file(part["file"], part["file_stamp"], part["image_sha256"] or "")
        return added.lastrowid if added.rowcount else None

    def _prepare(self) -> None:
        version = read_version(self._connection, self._path)
        # With WAL a commit waits for no disk, and a power cut can lose only the last ones. But its
        # readers share the writer's memory, so those on other hosts would get damaged rows.
        mode = "WAL" if self._has_wal else "TRUNCATE"
        self._connection.executescript(
            f"PRAGMA journal_mode = {mode}; PRAGMA synchronous = NORMAL;"
        )
        if version == FORMAT_VERSION:
            return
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

    def _forget_files(self, first_kept: int) -> None:
        """Forget the files whose rows are gone, except those that a restart would find."""
        query = "SELECT file, stamp, sha256 FROM watched_files WHERE part < ?"
        for file, *judged in self._connection.execute(query, [first_kept]).fetchall():
            is_escaped = "\\udc" in file  # Then the file has another name, which is not UTF-8.
            if is_escaped or os.path.exists(file):  # noqa: PTH110 (it never raises)
                self._put_file(file, *judged)
            else:
                self._connection.execute("DELETE FROM watched_files WHERE file = ?", [file])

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


def _pick(columns: Sequence[str], fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: storable(fields.get(name)) for name in columns}


def storable(value: Any) -> Any:
    """Escape what SQLite cannot store: a file's name need not be UTF-8."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def encode_result(answer: Mapping[str, Any]) -> str | None:
    """Return the task's own result as JSON of at most MAX_RESULT_BYTES, if it has one.

    A larger one loses its masks, and then its lowest scores, which `omitted` counts.
    """
    for name in (*_FINDINGS, "probabilities"):
        if name in answer:
            return _encode_within_limit(name, answer[name])
    return None


def _encode_within_limit(name: str, found: Any) -> str:
    text = _compact({name: found})
    if len(text) <= MAX_RESULT_BYTES:
        return text
    if name in _FINDINGS:
        boxes = [{key: one[key] for key in one if key != "segmentation"} for one in found]
        ranked: list[Any] = sorted(boxes, key=lambda one: -one["score"])
    else:
        ranked = sorted(found.items(), key=lambda pair: -pair[1])
    count = len(ranked)
    while len(text) > MAX_RESULT_BYTES:
        kept = ranked[:count] if name in _FINDINGS else dict(ranked[:count])
        text = _compact({name: kept, "omitted": len(ranked) - count})
        count = count * MAX_RESULT_BYTES // len(text)
    return text


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _size_on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK) * _BLOCK
