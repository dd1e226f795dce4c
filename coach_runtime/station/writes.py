"""Follows each watched file's events, from its first write until it is closed and read."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from coach_runtime.station.file_events import Change, FileEvent, FileEvents
from coach_runtime.station.folder_scan import is_image_name, read_stamp

PATIENCE_SECONDS = 10.0  # For a file that is not whole, and does not change.
UNFILLED_END = bytes(1024)  # How a file ends whose size was set before it was filled.
_MAX_OPEN_SECONDS = 60.0
_EVENT_SECONDS = 0.5  # For the event that explains why a file is gone.

REPLACED = (
    "The file was replaced or removed before it could be read. Have the camera give each part a "
    "name of its own, and leave the file until it has a verdict."
)
UNFINISHED = "Its writer did not finish and close the file. Check the camera and its connection."
_OVERFLOW = (
    "The system dropped file events, so files that were replaced or removed just now have no "
    "verdict. Check this machine's load, or raise fs.inotify.max_queued_events."
)

OnLoss = Callable[[str | None, float, str], None]  # Given the path, its arrival and the cause.
OnPath = Callable[[str], None]


@dataclass
class _Open:
    began: float
    last_write: float
    is_reported: bool = False


@dataclass(frozen=True)
class _Move:
    source: str
    time: float
    unread: dict[str, float]  # The files that it took along, with their arrivals.


class Writes:
    """One thread at a time may use it. Times are by `perf_counter`."""

    def __init__(
        self, events: FileEvents, lose: OnLoss, on_write: OnPath, on_delete: OnPath
    ) -> None:
        self._events, self._lose = events, lose
        self._on_write, self._on_delete = on_write, on_delete
        self.closed: dict[str, float] = {}  # Whole and not read yet, with their arrivals.
        self.touched: dict[str, Change] = {}  # Made, changed or closed, with no write.
        self._open: dict[str, _Open] = {}
        self._moves: dict[int, _Move] = {}  # Renames whose second half has not come, by cookie.

    def is_open(self, path: str) -> bool:
        return path in self._open

    def update(self) -> set[str]:
        """Take in the events. Return the paths that may have other content now."""
        events = self._events.take()
        for event in events:
            if event.change is Change.Q_OVERFLOW:
                # Their closing may have been dropped, so a scan is to find those that look whole.
                self._open = {path: one for path, one in self._open.items() if _is_unfilled(path)}
                self._lose(None, event.time, _OVERFLOW)
            elif event.change is Change.MOVED_FROM:
                self._begin_move(event)
            elif event.change is Change.MOVED_TO:
                self._end_move(event)
            elif not event.is_folder and is_image_name(Path(event.path).name):
                self._apply(event)
        return {event.path for event in events if event.change is not Change.ATTRIB}

    def expire_open(self, now: float, is_unchanged: Callable[[str], bool]) -> None:
        """Count, once, each file whose writer has stalled. It is still read if it is closed."""
        for path, state in list(self._open.items()):
            deadline = min(state.last_write + PATIENCE_SECONDS, state.began + _MAX_OPEN_SECONDS)
            if state.is_reported or now < deadline:
                continue
            if is_unchanged(path):  # Setting a file's time alone is a write that never closes.
                del self._open[path]
                self.touched[path] = Change.ATTRIB
            else:
                state.is_reported = True
                self._lose(path, state.began, UNFINISHED)

    def expire_missing(self, now: float) -> None:
        """Count the files that left the folder before they were read."""
        for cookie, move in list(self._moves.items()):
            if now > move.time + _EVENT_SECONDS:
                del self._moves[cookie]
                for path, arrived in move.unread.items():
                    self._lose(path, arrived, REPLACED)
        for path, arrived in list(self.closed.items()):
            if now > arrived + _EVENT_SECONDS and not read_stamp(path):
                self._lose_unread(path)

    def _apply(self, event: FileEvent) -> None:
        path = event.path
        if event.change is Change.MODIFY:
            self._lose_unread(path)
            self._on_write(path)
            state = self._open.setdefault(path, _Open(event.time, event.time))
            state.last_write = event.time
        elif event.change is Change.CLOSE_WRITE and path in self._open:
            del self._open[path]
            self.closed[path] = event.time
        elif event.change is Change.DELETE:
            self._lose_unread(path)
            self._lose_unfinished(path)
            self._on_delete(path)
        else:
            self.touched.setdefault(path, event.change)

    def _begin_move(self, event: FileEvent) -> None:
        source, paths = event.path, [event.path]
        if event.is_folder:
            paths = [path for path in self.closed if path.startswith(source + os.sep)]
        unread = {path: self.closed.pop(path) for path in paths if path in self.closed}
        state = self._open.pop(source, None)
        if state and not state.is_reported:
            unread[source] = state.began
        if unread:
            self._moves[event.cookie] = _Move(source, event.time, unread)

    def _end_move(self, event: FileEvent) -> None:
        path, name = event.path, Path(event.path).name
        is_watched = not name.startswith(".") if event.is_folder else is_image_name(name)
        if not is_watched:
            return
        move = self._moves.pop(event.cookie, None)
        if not event.is_folder:
            self._lose_unread(path)
            self._lose_unfinished(path)
            self.closed[path] = event.time
        elif move:
            for old, arrived in move.unread.items():
                self.closed[path + old.removeprefix(move.source)] = arrived

    def _lose_unread(self, path: str) -> None:
        if path in self.closed:
            self._lose(path, self.closed.pop(path), REPLACED)

    def _lose_unfinished(self, path: str) -> None:
        state = self._open.pop(path, None)
        if state and not state.is_reported:
            self._lose(path, state.began, UNFINISHED)


def _is_unfilled(path: str) -> bool:
    try:
        with Path(path).open("rb") as file:
            file.seek(-len(UNFILLED_END), os.SEEK_END)
            return file.read() == UNFILLED_END
    except OSError:
        return False
