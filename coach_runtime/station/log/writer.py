"""The record of every part. It carries on through locks, a full disk and its own deletion."""

import json
import shutil
import sqlite3
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from coach_runtime.errors import ModelError
from coach_runtime.models.folder import log
from coach_runtime.station.log.database import JudgedFile, KeptImage, Kind, LogDatabase, Retention
from coach_runtime.station.log.records import Record
from coach_runtime.storage import write_text

_UPKEEP_SECONDS = 0.5
_REPEAT_SECONDS = 60
_LOSS_SECONDS = 3600
_LOW_BYTES = 2 * 10**9  # A disk is nearly full when under both of these are free.
_LOW_SHARE = 0.1
_MAX_WAITING_BYTES = 128 * 10**6  # Of rows in memory, and as much again of images.
_ROW_BYTES = 1500  # About what a row takes in memory, beside its result.
_FAILURES = (OSError, sqlite3.Error, ModelError)


@dataclass(frozen=True)
class _Entry:
    record: Record
    kind: Kind | None = None  # None if its images are not to be kept.
    images: Sequence[KeptImage] = ()

    @property
    def row_bytes(self) -> int:
        rows = self.record.part, *self.record.views
        return sum(_ROW_BYTES + len(row.get("result") or "") for row in rows)

    @property
    def image_bytes(self) -> int:
        return sum(len(image.content) for image in self.images)


class PartLog:
    """Safe from threads, and from several servers. Writing to it never raises."""

    def __init__(self, folder: Path, retention: Retention) -> None:
        self.folder = folder
        self._retention = retention
        self._lock = threading.Lock()
        self._passed = count()
        self._waiting = deque[_Entry]()
        self._waiting_lock = threading.Lock()  # Its own, as a write can hold the other for long.
        self._waiting_row_bytes = 0
        self._waiting_image_bytes = 0
        self._database: LogDatabase | None = None
        self._problems = dict.fromkeys(("rows", "images", "loss", "space"), "")
        self._loss_until = 0.0
        self._said_at: dict[str, float] = {}
        self._has_removed_rows = False
        try:
            self._restore_waiting()
        except (OSError, ValueError, TypeError) as error:
            self._report_loss(f"A waiting-*.json in {folder} cannot be read: {error}. Remove it.")
        self._catch_up()

    @property
    def unwritten(self) -> int:
        return len(self._waiting)

    @property
    def problems(self) -> dict[str, str]:
        """By topic."""
        problems = dict(self._problems)
        if time.monotonic() > self._loss_until:
            del problems["loss"]
        return {topic: message for topic, message in problems.items() if message}

    def add(self, record: Record, images: Sequence[KeptImage] = (), is_novel: bool = False) -> bool:
        """Return whether the row is written, and so outlives a killed server. If not, it waits."""
        kind = self._kind(record.part["verdict"], is_novel) if images else None
        entry = _Entry(record, kind, images if kind else ())
        if not (self._problems["rows"] or self._waiting) and self._write(entry):
            return True
        if not self._add_waiting(entry):
            self._report_loss(f"Rows are lost: too many have waited for the log in {self.folder}.")
        return False

    def find_file(self, file: str) -> JudgedFile | None:
        """Return what was last judged under that watched path, as far as the log can tell."""
        with self._lock, suppress(*_FAILURES):
            return self._database.find_file(file) if self._database else None
        return None

    def put_file(self, file: str, judged: JudgedFile) -> None:
        """Note that a file needs no verdict, as it had one under another stamp or folder."""
        if not self._problems["rows"]:
            with self._writing():
                self._open().put_file(file, judged)

    def latest_frames(self, count: int) -> list[tuple[str, str | None]]:
        with self._lock, suppress(*_FAILURES):
            return self._database.latest_frames(count) if self._database else []
        return []

    def maintain(self, stop: threading.Event) -> None:
        """Write the rows that wait, and keep the log under its cap, until `stop`."""
        while not stop.wait(_UPKEEP_SECONDS):
            self._catch_up()
            if not self._problems["rows"]:
                with self._writing():
                    self._open().index_part_ids()
            while not self._problems["rows"] and self._remove_oldest():
                if stop.wait(0.01):  # So that parts get their turn.
                    return

    def close(self) -> None:
        """Write the rows that wait, or else leave them for the next start."""
        if self._waiting:
            self._catch_up()
        if self._waiting:
            self._save_waiting()
        if self._database:
            self._database.close()

    def _kind(self, verdict: Kind, is_novel: bool) -> Kind | None:
        if verdict != "ok":
            return verdict
        if not self._retention.keep_every:
            return None
        if next(self._passed) % self._retention.keep_every == 0 or is_novel:
            return "ok"
        return None if self._problems["space"] else "recent"

    def _catch_up(self) -> None:
        with self._writing():
            self._open()
            if not self._waiting:
                self._problems["rows"] = ""
        while self._waiting and self._write(self._waiting[0]):
            with self._waiting_lock:
                entry = self._waiting.popleft()
                self._waiting_row_bytes -= entry.row_bytes
                self._waiting_image_bytes -= entry.image_bytes
        self._check_space()

    def _write(self, entry: _Entry) -> bool:
        with self._writing():
            database = self._open()
            part = database.add(entry.record)
            self._problems["rows"] = ""
            if part and entry.kind:
                try:
                    database.add_images(part, entry.kind, entry.images)
                    self._problems["images"] = ""
                except _FAILURES as error:
                    self._report_failure("images", "Images are NOT being kept", error)
            return True
        return False

    def _add_waiting(self, entry: _Entry) -> bool:
        """Return whether there was room for its row. Images are the first to be left out."""
        with self._waiting_lock:
            if self._waiting_row_bytes + entry.row_bytes > _MAX_WAITING_BYTES:
                return False
            room = _MAX_WAITING_BYTES if entry.kind == "nok" else _MAX_WAITING_BYTES // 2
            if self._waiting_image_bytes + entry.image_bytes > room:
                entry = replace(entry, kind=None, images=())
            self._waiting.append(entry)
            self._waiting_row_bytes += entry.row_bytes
            self._waiting_image_bytes += entry.image_bytes
            return True

    def _save_waiting(self) -> None:
        path = self.folder / f"waiting-{uuid.uuid4().hex}.json"
        try:
            write_text(path, json.dumps([asdict(entry.record) for entry in self._waiting]))
            log.warning("%d rows wait in %s for the next start.", self.unwritten, path)
        except OSError as error:
            log.error("%d rows that waited are lost: %s.", self.unwritten, error)

    def _restore_waiting(self) -> None:
        """Take over the rows that stopped servers have left."""
        for path in sorted(self.folder.glob("waiting-*.json")):
            try:
                records = [Record(**fields) for fields in json.loads(path.read_bytes())]
                path.unlink()
            except FileNotFoundError:
                continue  # Another server was first.
            for record in records:
                self._add_waiting(_Entry(record))

    def _remove_oldest(self) -> bool:
        with self._writing():
            has_removed = self._open().remove_oldest()
            if has_removed and not self._has_removed_rows:
                self._has_removed_rows = True
                log.warning(
                    "The log in %s has reached --max-log-gb, so its oldest rows are being removed, "
                    "rejects last.",
                    self.folder,
                )
            return has_removed
        return False

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Hold the lock. A failure ends the block, and becomes a problem."""
        with self._lock:
            try:
                yield
            except _FAILURES as error:
                self._report_failure("rows", "Parts are NOT being logged", error)

    def _open(self) -> LogDatabase:
        if self._database and not self._database.is_in_place:
            self._database.abandon()
            self._database = None
            self._report_loss(
                f"The log in {self.folder} was deleted or moved at {datetime.now(UTC):%H:%M} UTC, "
                "and a new one takes its place. To trace earlier parts, find the old one or a "
                "backup, and give it to `coach trace --log`."
            )
        if not self._database:
            self._database = LogDatabase(self.folder, self._retention)
        return self._database

    def _check_space(self) -> None:
        try:
            disk = shutil.disk_usage(self.folder)
        except OSError:
            return  # Then the log cannot be written either, which is reported.
        if disk.free >= min(_LOW_BYTES, _LOW_SHARE * disk.total):
            self._problems["space"] = ""
            return
        cause = f"The disk of {self.folder} is nearly full, with {disk.free / 1e6:,.0f} MB free."
        self._report("space", f"{cause} Free some space, or lower --keep-gb.")

    def _report_loss(self, message: str) -> None:
        """Make it a problem for an hour, as nothing that happens later undoes it."""
        self._loss_until = time.monotonic() + _LOSS_SECONDS
        self._report("loss", message)

    def _report_failure(self, topic: str, what: str, error: Exception) -> None:
        fix = "Free some space, or check the folder."
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            fix = "Close the program that is writing to it."
        self._report(topic, f"{what} in {self.folder}: {error}. {fix}")

    def _report(self, topic: str, message: str) -> None:
        """Make it the topic's problem, and print it, at most once a minute for each topic."""
        self._problems[topic] = message
        now = time.monotonic()
        if topic not in self._said_at or now > self._said_at[topic] + _REPEAT_SECONDS:
            self._said_at[topic] = now
            log.error(message)
