"""Judges each image that a camera writes into a folder, once."""

import errno
import json
import os
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from coach_runtime.clutter import is_clutter_folder
from coach_runtime.errors import InputError, SetupError, TooLarge
from coach_runtime.models.folder import log
from coach_runtime.models.image_model import ImageModel
from coach_runtime.mounts import mount_point
from coach_runtime.station.alarms import Loop, Problem
from coach_runtime.station.arrivals import Arrival, Arrivals
from coach_runtime.station.file_events import (
    UNFILLED_END,
    Stamp,
    is_image_name,
    open_events,
    read_stamp,
)
from coach_runtime.station.log.database import JudgedFile
from coach_runtime.station.parts import Answer, IncomingImage
from coach_runtime.station.station import Station

_SCAN_SECONDS = 0.2
_WAIT_SECONDS = 0.1
_LATE_SECONDS = 30
_MAX_UNPRINTED = 1000


class WatchedFolder:
    """The log says what has been judged, so the folder itself is never written."""

    def __init__(self, folder: Path, station: Station, report: Callable[[Answer], None]) -> None:
        self._folder = folder
        self._station = station
        self._report = report
        try:
            self._events = open_events()
        except OSError as error:
            raise SetupError(
                f"Cannot watch {folder}: {error.strerror}. Raise fs.inotify.max_user_instances."
            ) from error
        self._arrivals = Arrivals(self._events, station.limits.megabytes * 1e6, self._count_lost)
        self._scan_problems: list[Problem] = []
        self._mount = mount_point(folder)
        # Here, so that the events are on before the server says that it is ready.
        self._files = self._list_files()
        self.loops: list[Loop] = [self._events.collect, self._follow_events, self._scan]
        self.loops += [self._judge_all] * station.worker_count

    @property
    def waiting(self) -> int:
        return len(self._arrivals.backlog)

    @property
    def problems(self) -> list[Problem]:
        waiting = self._arrivals.backlog.all()
        now = time.perf_counter()
        longest = now - min((arrival.arrived for arrival in waiting), default=now)
        if len(waiting) <= self._station.limits.queue and longest <= _LATE_SECONDS:
            return self._scan_problems
        backlog = (
            f"There is a backlog in {self._folder}: {len(waiting):,} waiting, the oldest for "
            f"{longest:,.0f} seconds. If it grows, slow the camera down, or use a faster model."
        )
        return [*self._scan_problems, Problem("backlog", backlog)]

    def _follow_events(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._events.has_news.wait(_WAIT_SECONDS)
            self._events.has_news.clear()
            self._arrivals.update()
        self._arrivals.close()

    def _scan(self, stop: threading.Event) -> None:
        """Find what no event tells of: files that were waiting, and those of another host."""
        self._add_changed_files(stop, were_waiting=True)
        pause = _SCAN_SECONDS
        while not stop.wait(pause):
            began = time.monotonic()
            self._files = self._list_files()
            pause = max(_SCAN_SECONDS, 4 * (time.monotonic() - began))  # For a vast folder.
            self._add_changed_files(stop, were_waiting=False)

    def _add_changed_files(self, stop: threading.Event, were_waiting: bool) -> None:
        files = self._files
        changed = [path for path in files if files[path] != self._arrivals.stamp_of(path)]
        for path in sorted(changed, key=lambda path: (files[path].modified_ns, path)):
            if stop.is_set():
                return
            self._arrivals.add_found(path, self._station.log.find_file(path), were_waiting)
        self._arrivals.forget_all_but(files)

    def _list_files(self) -> dict[str, Stamp]:
        """List the images below the folder, and have the system watch each subfolder.

        A folder is read once, however many links lead to it. A link that leads above the top, or
        to the images that the log keeps, is not followed.
        """
        top = str(self._folder)
        log_folder = self._station.log.folder
        barred = (*self._folder.parents, log_folder / "images", log_folder / "marked")
        seen = {_identity(folder) for folder in barred}
        files: dict[str, Stamp] = {}
        unread: list[Problem] = []
        unwatched: list[Problem] = []
        folders = deque([top])
        while folders:
            folder = folders.popleft()
            identity = _identity(folder)
            if identity and identity in seen and folder != top:
                continue
            seen.add(identity)
            try:
                self._events.watch(folder)
            except OSError as error:
                if error.errno == errno.ENOSPC:  # Reading it meets any other cause.
                    fix = "Remove old folders, or raise fs.inotify.max_user_watches."
                    cause = f"The system gives no events for {folder}."
                    unwatched.append(Problem("events", f"{cause} {fix}"))
            try:
                _read_folder(folder, files, folders)
            except OSError as error:
                if folder == top or not isinstance(error, FileNotFoundError):
                    cause = f"Cannot watch {error.filename}: {error.strerror}."
                    stops_parts = error.filename == top
                    unread.append(
                        Problem("folder", f"{cause} Check it and its rights.", stops_parts)
                    )
        problems = (self._check_mount() or unread[:1]) + unwatched[:1]
        for problem in set(problems) - set(self._scan_problems):
            log.error(problem.message)
        self._scan_problems = problems
        return files

    def _check_mount(self) -> list[Problem]:
        """Report a share that was unmounted, which leaves only an empty folder."""
        mount = mount_point(self._folder)
        if mount.is_relative_to(self._mount):
            self._mount = mount
            return []
        message = f"{self._mount} is no longer mounted, so no file can arrive. Mount it again."
        return [Problem("mount", message, stops_parts=True)]

    def _judge_all(self, stop: threading.Event) -> None:
        while not stop.is_set():
            if arrival := self._arrivals.backlog.take(_WAIT_SECONDS):
                with self._station.queued(is_request=False):
                    if self._arrivals.prepare(arrival):
                        self._judge(arrival)

    def _judge(self, arrival: Arrival) -> None:
        station = self._station
        path = arrival.path
        if arrival.sha256 is not None and arrival.sha256 == arrival.judged_sha256:
            station.log.put_file(path, JudgedFile(str(arrival.stamp), arrival.sha256))
            arrival.content = None
            return
        content = arrival.content or b""
        incoming = IncomingImage(Path(path).stem, content, arrival.arrived, file=path)
        incoming.identity = arrival.part
        if arrival.has_own_stamp:
            incoming.file_stamp = str(arrival.stamp)
            incoming.is_in_folder = self._arrivals.is_latest(arrival)
        loaded = station.live.loaded
        try:
            station.limits.require_bytes(arrival.stamp.size)
            if arrival.content is None:
                raise InputError(f"Cannot read {path}. Check its rights, and its disk.")
            station.check_size(incoming)
            image = loaded.model.reader.open(content, path)
        except TooLarge as error:
            answer = station.refuse(incoming, str(error))
        except Exception as error:  # Whatever a torn file does to a decoder.
            if self._arrivals.postpone(arrival):
                return
            cause = str(error) if isinstance(error, InputError) else f"Cannot read it: {error}"
            answer = station.refuse(incoming, cause)
        else:
            if _may_be_unfilled(content, image, loaded.model) and self._arrivals.postpone(arrival):
                return
            arrival.content = None
            answer = station.submit(incoming, loaded, image).result()
        arrival.content = None
        self._report({"file": path, **answer})

    def _count_lost(self, path: str | None, arrived: float, cause: str) -> None:
        incoming = IncomingImage(Path(path).stem if path else None, arrived=arrived, file=path)
        self._report({"file": path, **self._station.refuse(incoming, cause)})


class Printer:
    """Prints a line for each watched part, and never holds the line up."""

    def __init__(self) -> None:
        self._lines = queue.Queue[bytes](_MAX_UNPRINTED)
        self._has_failed = False
        threading.Thread(target=self._write, daemon=True).start()

    def print(self, answer: Answer) -> None:
        try:
            self._lines.put_nowait(f"{json.dumps(answer)}\n".encode())
        except queue.Full:
            self._fail("nothing reads them")

    def _write(self) -> None:
        while line := self._lines.get():
            try:
                while line:  # Past Python's buffer, whose lock a stalled write would keep at exit.
                    line = line[os.write(sys.stdout.fileno(), line) :]
            except OSError as error:
                self._fail(str(error.strerror))

    def _fail(self, cause: str) -> None:
        if not self._has_failed:
            log.error("Verdicts are missing from stdout: %s. The log still gets them.", cause)
        self._has_failed = True


def _may_be_unfilled(content: bytes, image: Image.Image, model: ImageModel) -> bool:
    """Tell whether its writer set the file's size, and has yet to fill in the last rows."""
    checks = model.operating_point.frame_checks
    return content.endswith(UNFILLED_END) and checks.may_lack_rows(image)


def _read_folder(folder: str, files: dict[str, Stamp], folders: deque[str]) -> None:
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_clutter_folder(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.appendleft(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry.path):  # noqa: PTH112 (it never raises)
                folders.append(entry.path)  # Last, so that a folder goes by its own name.
            elif is_image_name(entry.name):
                stamp = read_stamp(entry.path)
                if stamp:
                    files[entry.path] = stamp


def _identity(folder: str | Path) -> tuple[int, int] | None:
    try:
        status = Path(folder).stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None  # Some shares have no inodes.
