"""What the system tells of the files in some folders. Only Linux tells when a writer closes one.

watchdog's observer would not do: it hides an overflow, gives a change of rights as a write and a
rename from outside as a new file, and follows neither links nor folders that are moved in.
"""

import os
import selectors
import sys
import threading
import time
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

_MAX_UNREAD = 100_000  # Past this the system's own queue fills, and it reports the overflow.
_WAIT_SECONDS = 0.2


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
    """Those of a system that tells nothing, where files are found by scanning alone."""

    def __init__(self) -> None:
        self.has_news = threading.Event()

    def watch(self, folder: str) -> None:
        """Report the changes directly in that folder, from now on."""

    def collect(self, stop: threading.Event) -> None:
        """Read events as they come, until `stop`: the system merges like ones that lie unread."""
        stop.wait()

    def take(self) -> list[FileEvent]:
        """All that has happened since the last call, in order."""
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
                events, self._unread = self._unread, []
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
            change, is_folder = _CHANGES[event.mask & ~Mask.ISDIR], Mask.ISDIR in event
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
            if is_folder and is_new and not Path(path).name.startswith("."):
                with suppress(OSError):  # The next scan tries again, and reports it.
                    self.watch(path)

        def _unwatch(self, top: str) -> None:
            for watch, folder in list(self._folders.items()):
                if folder == top or folder.startswith(top + os.sep):
                    del self._folders[watch]
                    with suppress(OSError):  # The system has removed it already.
                        self._inotify.rm_watch(watch)

    open_events = _InotifyEvents
