"""Judges each image that a camera writes into a folder, once."""

import errno
import threading
import time
from collections.abc import Callable
from pathlib import Path

from coach_runtime.errors import InputError, SetupError, TooLarge
from coach_runtime.models.folder import log
from coach_runtime.station.arrivals import Arrivals
from coach_runtime.station.backlog import Arrival
from coach_runtime.station.file_events import open_events
from coach_runtime.station.folder_scan import Listing, scan_folder
from coach_runtime.station.health import Problem
from coach_runtime.station.log_database import JudgedFile
from coach_runtime.station.server import Chore
from coach_runtime.station.station import Answer, Part, Station

_SCAN_SECONDS, _WAIT_SECONDS = 0.2, 0.1
_LATE_SECONDS = 30


class HotFolder:
    """The log says what has been judged, so the folder itself is never written."""

    def __init__(self, folder: Path, station: Station, report: Callable[[Answer], None]) -> None:
        self._folder, self._station, self._report = folder, station, report
        try:
            self._events = open_events()
        except OSError as error:
            raise SetupError(
                f"Cannot watch {folder}: {error.strerror}. Raise fs.inotify.max_user_instances."
            ) from error
        self._arrivals = Arrivals(self._events, station.limits.megabytes * 1e6, self._count_lost)
        self._scan_problems: list[Problem] = []
        # Here, so that the events are on before the server says that it is ready.
        self._first_listing: Listing | None = self._list()

    @property
    def chores(self) -> list[Chore]:
        """Each needs a thread of its own."""
        judges = [self._judge_all] * self._station.calls
        return [self._events.collect, self._follow_events, self._scan, *judges]

    @property
    def waiting(self) -> int:
        return len(self._arrivals.backlog)

    @property
    def problems(self) -> list[Problem]:
        waiting, now = self._arrivals.backlog.all(), time.perf_counter()
        longest = now - min((arrival.arrived for arrival in waiting), default=now)
        if len(waiting) <= self._station.limits.queue and longest <= _LATE_SECONDS:
            return self._scan_problems
        backlog = (
            f"There is a backlog in {self._folder}: {len(waiting):,} waiting, the oldest for "
            f"{longest:,.0f} seconds. If it grows, slow the camera down, or use a faster model."
        )
        return [*self._scan_problems, Problem(backlog)]

    def _follow_events(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._events.has_news.wait(_WAIT_SECONDS)
            self._events.has_news.clear()
            self._arrivals.update()
        self._arrivals.close()

    def _scan(self, stop: threading.Event) -> None:
        """Find what no event tells of: files that were waiting, and those of another host."""
        pause = 0.0
        while not stop.wait(pause):
            began, is_first = time.monotonic(), self._first_listing is not None
            files, _ = self._first_listing or self._list()
            self._first_listing = None
            pause = max(_SCAN_SECONDS, 4 * (time.monotonic() - began))  # For a vast folder.
            changed = [path for path in files if files[path] != self._arrivals.stamp_of(path)]
            for path in sorted(changed, key=lambda path: (files[path].modified_ns, path)):
                if stop.is_set():
                    return
                self._arrivals.add_found(path, self._station.log.find_file(path), is_first)
            self._arrivals.forget_all_but(files)

    def _list(self) -> Listing:
        unwatched: list[str] = []

        def watch(folder: str) -> None:
            try:
                self._events.watch(folder)
            except OSError as error:  # The scan itself meets any other cause.
                if error.errno == errno.ENOSPC:
                    unwatched.append(folder)

        listing = scan_folder(self._folder, self._station.log.folder, watch)
        problems = [
            Problem(
                f"Cannot watch {error.filename}: {error.strerror}. Check it and its rights.",
                stops_parts=error.filename == str(self._folder),
            )
            for error in listing.errors[:1]
        ]
        if unwatched:
            fix = "Remove old folders, or raise fs.inotify.max_user_watches."
            problems.append(Problem(f"The system gives no events for {unwatched[0]}. {fix}"))
        for problem in set(problems) - set(self._scan_problems):
            log.error(problem.message)
        self._scan_problems = problems
        return listing

    def _judge_all(self, stop: threading.Event) -> None:
        station = self._station
        while not stop.is_set():
            arrival = self._arrivals.backlog.take(_WAIT_SECONDS)
            if not arrival:
                continue
            with station.queued(is_request=False):
                if self._arrivals.prepare(arrival):
                    station.workers.submit(self._judge, arrival).result()

    def _judge(self, arrival: Arrival) -> None:
        station, loaded, path = self._station, self._station.live.loaded, arrival.path
        if arrival.sha256 is not None and arrival.sha256 == arrival.judged_sha256:
            station.log.put_file(path, JudgedFile(str(arrival.stamp), arrival.sha256))
            arrival.content = None
            return
        part = Part(Path(path).stem, arrival.content or b"", path, arrived=arrival.arrived)
        part.identity = arrival.part
        if arrival.has_own_stamp:
            part.file_stamp = str(arrival.stamp)
            part.is_in_folder = self._arrivals.is_latest(arrival)
        try:
            station.limits.require_bytes(arrival.stamp.size)
            if arrival.content is None:
                raise InputError(f"Cannot read {path}. Check its rights, and its disk.")
            station.admit(part)
            image = loaded.model.reader.open(part.content, path)
        except TooLarge as error:
            answer = station.refuse(part, str(error))
        except Exception as error:  # Whatever a torn file does to a decoder.
            if self._arrivals.postpone(arrival):
                return
            cause = str(error) if isinstance(error, InputError) else f"Cannot read it: {error}"
            answer = station.refuse(part, cause)
        else:
            arrival.content = None
            answer = station.inspect(part, loaded, image)
        arrival.content = None
        self._report({"file": path, **answer})

    def _count_lost(self, path: str | None, arrived: float, cause: str) -> None:
        part = Part(Path(path).stem if path else None, file=path, arrived=arrived)
        self._report({"file": path, **self._station.refuse(part, cause)})
