"""What the system tells of watched files: each one's stamp, and its writes until it is closed.

Only Linux tells when a writer closes a file. watchdog's observer would not do: it hides an
overflow, gives a change of rights as a write and a rename from outside as a new file, and follows
neither links nor folders that are moved in.
"""

import os
import selectors
import stat
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from coach_runtime.clutter import is_clutter_folder
from coach_runtime.images.decoding import IMAGE_SUFFIXES, UNREAD_SUFFIXES

PATIENCE_SECONDS = 10.0  # For a file that is not whole, and does not change.
UNFILLED_END = bytes(1024)  # How a file ends whose size was set before it was filled.
_MAX_OPEN_SECONDS = 60.0
_EVENT_SECONDS = 0.5  # For the event that explains why a file is gone.
_MAX_UNREAD = 100_000  # Past this the system's own queue fills, and it reports the overflow.
_WAIT_SECONDS = 0.2
_SUFFIXES = tuple(IMAGE_SUFFIXES | UNREAD_SUFFIXES)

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


class Stamp(NamedTuple):
    """One version of a file. A writer can set the first two as it likes, but not the others."""

    modified_ns: int
    size: int
    inode: int
    changed_ns: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(_SUFFIXES)


def read_stamp(path: str) -> Stamp | None:
    """Return the file's stamp, or None if there is no ordinary file there."""
    try:
        own = os.lstat(path)
        status = Path(path).stat() if stat.S_ISLNK(own.st_mode) else own
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    changed_ns = max(own.st_ctime_ns, status.st_ctime_ns)
    return Stamp(status.st_mtime_ns, status.st_size, status.st_ino, changed_ns)


class Change(Enum):
    """By inotify's names."""

    CREATE = auto()
    MODIFY = auto()
    CLOSE_WRITE = auto()
    ATTRIB = auto()
    MOVED_FROM = auto()
    MOVED_TO = auto()
    DELETE = auto()
    Q_OVERFLOW = auto()


class FileEvent(NamedTuple):
    change: Change
    path: str
    is_folder: bool
    cookie: int  # The two halves of a rename share it.
    time: float  # By `perf_counter`.


class FileEvents:
    """The events of a system that tells nothing, where files are found by scanning alone."""

    def __init__(self) -> None:
        self.has_news = threading.Event()

    def watch(self, folder: str) -> None:
        """Report the changes directly in that folder, from now on."""

    def collect(self, stop: threading.Event) -> None:
        """Read events as they come, until `stop`: the system merges like ones that lie unread."""
        stop.wait()

    def take(self) -> list[FileEvent]:
        """Return all that has happened since the last call, in order."""
        return []


if sys.platform != "linux":
    open_events = FileEvents
else:
    from asyncinotify import Event, Inotify, Mask, Watch

    _CHANGES = {Mask[change.name]: change for change in Change}
    _MASK = Mask(sum(_CHANGES)) & ~Mask.Q_OVERFLOW | Mask.ONLYDIR | Mask.EXCL_UNLINK

    class _InotifyEvents(FileEvents):
        def __init__(self) -> None:
            super().__init__()
            self._inotify = Inotify(cache_size=100, sync_timeout=0)
            self._lock = threading.RLock()
            self._folders: dict[Watch, str] = {}
            self._links: set[str] = set()
            self._unread: list[FileEvent] = []

        def watch(self, folder: str) -> None:
            with self._lock:
                self._folders[self._inotify.add_watch(folder, _MASK)] = folder
                if os.path.islink(folder):  # noqa: PTH114 (it never raises)
                    self._links.add(folder)

        def collect(self, stop: threading.Event) -> None:
            with selectors.DefaultSelector() as selector:
                selector.register(self._inotify.fd, selectors.EVENT_READ)
                while not stop.is_set():
                    if len(self._unread) >= _MAX_UNREAD:
                        stop.wait(_WAIT_SECONDS)
                    elif selector.select(_WAIT_SECONDS):
                        self._read()
                        self.has_news.set()

        def take(self) -> list[FileEvent]:
            with self._lock:
                self._read()
                events = self._unread
                self._unread = []
            return events

        def _read(self) -> None:
            with self._lock:
                while len(self._unread) < _MAX_UNREAD:
                    event = self._inotify.sync_get()
                    if not event:
                        return
                    self._add(event)

        def _add(self, event: Event) -> None:
            now = time.perf_counter()
            if Mask.Q_OVERFLOW in event:
                self._unread.append(FileEvent(Change.Q_OVERFLOW, "", False, 0, now))
            if not event.watch or event.watch not in self._folders:
                return
            if Mask.IGNORED in event:
                del self._folders[event.watch]
            if not event.name:
                return
            path = str(Path(self._folders[event.watch], event.name))
            change = _CHANGES[event.mask & ~Mask.ISDIR]
            is_folder = Mask.ISDIR in event
            self._unread.append(FileEvent(change, path, is_folder, event.cookie, now))
            self._follow_folders(change, path, is_folder)

        def _follow_folders(self, change: Change, path: str, is_folder: bool) -> None:
            is_new = change in (Change.CREATE, Change.MOVED_TO)
            is_gone = change in (Change.DELETE, Change.MOVED_FROM)
            if path in self._links and (is_new or is_gone):
                self._links.remove(path)
                self._unwatch(path)
            if is_folder and change is Change.MOVED_FROM:
                self._unwatch(path)
            if is_folder and is_new and not is_clutter_folder(Path(path).name):
                with suppress(OSError):  # The next scan tries again, and reports it.
                    self.watch(path)

        def _unwatch(self, top: str) -> None:
            for watch, folder in list(self._folders.items()):
                if folder == top or folder.startswith(top + os.sep):
                    del self._folders[watch]
                    with suppress(OSError):  # The system has removed it already.
                        self._inotify.rm_watch(watch)

    open_events = _InotifyEvents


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
    """Follows each file until it is closed and read. One thread at a time may use it."""

    def __init__(
        self, events: FileEvents, lose: OnLoss, on_write: OnPath, on_delete: OnPath
    ) -> None:
        self._events = events
        self._lose = lose
        self._on_write = on_write
        self._on_delete = on_delete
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
        source = event.path
        paths = [source]
        if event.is_folder:
            paths = [path for path in self.closed if path.startswith(source + os.sep)]
        unread = {path: self.closed.pop(path) for path in paths if path in self.closed}
        state = self._open.pop(source, None)
        if state and not state.is_reported:
            unread[source] = state.began
        if unread:
            self._moves[event.cookie] = _Move(source, event.time, unread)

    def _end_move(self, event: FileEvent) -> None:
        path = event.path
        name = Path(path).name
        is_watched = not is_clutter_folder(name) if event.is_folder else is_image_name(name)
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
