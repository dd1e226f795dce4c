"""The record of every part. It carries on through locks, a full disk and its own deletion."""

import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

from coach_runtime.errors import ModelError
from coach_runtime.models.folder import log
from coach_runtime.station.kept_images import KeptImages, Kind
from coach_runtime.station.log_database import JudgedFile, LogDatabase, Record
from coach_runtime.station.log_format import FILE_NAME
from coach_runtime.station.waiting_rows import Entry, WaitingRows

_UPKEEP_SECONDS, _REPEAT_SECONDS, _LOSS_SECONDS = 0.5, 60, 3600
_LOW_BYTES, _LOW_SHARE = 2 * 10**9, 0.1  # A disk is nearly full when under both are free.
_FAILURES = (OSError, sqlite3.Error, ModelError)


@dataclass(frozen=True)
class Retention:
    log_bytes: int
    image_bytes: int
    keep_every: int  # One ok image in so many outlasts the others. With 0, none is kept.


class PartLog:
    """Safe from threads, and from several servers. Writing to it never raises."""

    def __init__(self, folder: Path, retention: Retention) -> None:
        self.folder, self._retention = folder, retention
        self.waiting = WaitingRows()
        self._images = KeptImages(folder / "images", retention.image_bytes)
        self._lock, self._passed = threading.Lock(), count()
        self._database: LogDatabase | None = None
        self._row_error: str | None = None
        self._image_error: str | None = None
        self._low_space: str | None = None
        self._loss, self._loss_until = "", 0.0
        self._said_at: dict[str, float] = {}
        self._has_removed_rows = False
        try:
            self.waiting.restore(folder)
        except (OSError, ValueError, TypeError) as error:
            self._report_loss(f"A waiting-*.json in {folder} cannot be read: {error}. Remove it.")
        self._catch_up()

    @property
    def problems(self) -> list[str]:
        loss = self._loss if time.monotonic() < self._loss_until else None
        return [one for one in (self._row_error, self._image_error, loss, self._low_space) if one]

    def add(self, record: Record, image: bytes, suffix: str, is_novel: bool = False) -> bool:
        """Return whether the row is written, and so outlives a killed server. If not, it waits."""
        kind = self._kind(record.part["verdict"], is_novel) if image else None
        entry = Entry(record, kind, image if kind else b"", suffix)
        if not (self._row_error or self.waiting) and self._write(entry):
            return True
        if not self.waiting.add(entry):
            self._report_loss(f"Rows are lost: too many have waited for the log in {self.folder}.")
        return False

    def find_file(self, file: str) -> JudgedFile | None:
        """What was last judged under that watched path, as far as the log can tell."""
        with self._lock, suppress(*_FAILURES):
            return self._database.find_file(file) if self._database else None
        return None

    def put_file(self, file: str, judged: JudgedFile) -> None:
        """Note that a file needs no verdict, as it had one under another stamp or folder."""
        if not self._row_error:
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
            while not self._row_error and self._remove_oldest():
                if stop.wait(0.01):  # So that parts get their turn.
                    return

    def close(self) -> None:
        """Write the rows that wait, or else leave them for the next start."""
        if self.waiting:
            self._catch_up()
        if self.waiting:
            try:
                path = self.waiting.save(self.folder)
                log.warning("%d rows wait in %s for the next start.", len(self.waiting), path)
            except OSError as error:
                log.error("%d rows that waited are lost: %s.", len(self.waiting), error)
        if self._database:
            self._database.close()

    def _kind(self, verdict: Kind, is_novel: bool) -> Kind | None:
        if verdict != "ok":
            return verdict
        if not self._retention.keep_every:
            return None
        if next(self._passed) % self._retention.keep_every == 0 or is_novel:
            return "ok"
        return None if self._low_space else "recent"

    def _catch_up(self) -> None:
        with self._writing():
            self._open()
            if not self.waiting:
                self._row_error = None
        while self.waiting and self._write(self.waiting.first()):
            self.waiting.remove_first()
        self._check_space()

    def _write(self, entry: Entry) -> bool:
        with self._writing():
            database = self._open()
            part = database.add(entry.record)
            self._row_error = None
            if part and entry.kind:
                self._keep_image(database, part, entry.kind, entry)
            return True
        return False

    def _keep_image(self, database: LogDatabase, part: int, kind: Kind, entry: Entry) -> None:
        try:
            self._images.add(database.connection, part, kind, entry.image, entry.suffix)
            self._image_error = None
        except _FAILURES as error:
            self._image_error = self._explain("Images are NOT being kept", error)

    def _remove_oldest(self) -> bool:
        with self._writing():
            has_removed = self._open().remove_oldest(self._retention.log_bytes)
            if has_removed and not self._has_removed_rows:
                self._has_removed_rows = True
                log.warning(
                    "The log in %s has reached --max-log-gb, so its oldest rows are being removed.",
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
                self._row_error = self._explain("Parts are NOT being logged", error)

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
            self._database = LogDatabase(self.folder / FILE_NAME, self._images)
        return self._database

    def _check_space(self) -> None:
        try:
            disk = shutil.disk_usage(self.folder)
        except OSError:
            return  # Then the log cannot be written either, which is reported.
        if disk.free >= min(_LOW_BYTES, _LOW_SHARE * disk.total):
            self._low_space = None
            return
        self._low_space = (
            f"The disk of {self.folder} is nearly full, with {disk.free / 1e6:,.0f} MB free. "
            "Free some space, or lower --keep-gb."
        )
        self._say("space", self._low_space)

    def _report_loss(self, message: str) -> None:
        """Make it a problem for an hour, as nothing that happens later undoes it."""
        self._loss, self._loss_until = message, time.monotonic() + _LOSS_SECONDS
        self._say("loss", message)

    def _explain(self, what: str, error: Exception) -> str:
        fix = "Free some space, or check the folder."
        if getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
            fix = "Close the program that is writing to it."
        message = f"{what} in {self.folder}: {error}. {fix}"
        self._say(what, message)
        return message

    def _say(self, topic: str, message: str) -> None:
        """Print it, at most once a minute for each topic."""
        now = time.monotonic()
        if topic not in self._said_at or now > self._said_at[topic] + _REPEAT_SECONDS:
            self._said_at[topic] = now
            log.error(message)
