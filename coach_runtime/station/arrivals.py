"""Accounts for every version of every file in a watched folder: it is queued, or it is lost.

A file is read as soon as its writer closes or renames it. One that only a scan finds is read at
once too, and then held, to see whether it is still changing.
"""

import hashlib
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from coach_runtime.station.file_events import (
    PATIENCE_SECONDS,
    REPLACED,
    UNFILLED_END,
    UNFINISHED,
    Change,
    FileEvents,
    OnLoss,
    Stamp,
    Writes,
    read_stamp,
)
from coach_runtime.station.log.database import JudgedFile

_HOLD_SECONDS = 1.0
_MAX_BYTES = 256 * 10**6  # Of files that were read on arrival. Others are read in their turn.
_MIN_BYTES = 4096  # What each is counted as at least, so that their number is bounded too.
_MAX_FRESH = 8  # A new part waits behind no more than this.
_RECENT_SECONDS = 60  # Older files that wait at the start are not read until their turn.
_HEADER_BYTES = 64  # Some writers fill in sizes and offsets there last.
_STOPPED = "The file was replaced or removed, and the server stopped before its turn."


@dataclass(eq=False, slots=True)
class Arrival:
    """One version of one file."""

    path: str
    stamp: Stamp
    arrived: float  # By `perf_counter`.
    content: bytes | None = None  # None until it is read, and once it is judged.
    is_closed: bool = False  # Whether its writer is known to have closed or renamed it.
    is_old: bool = False  # Whether new parts go first.
    is_continued: bool = False  # Whether a later version carries on where this one ends.
    has_own_stamp: bool = True  # False if the clock was too coarse to tell it from the last.
    sha256: str | None = None  # From its turn on. Empty if it has no content.
    judged_sha256: str | None = None  # With this content it is no new part.
    part: object = field(default_factory=object)  # Shared by the files that are one part.
    seen: float = field(default_factory=time.perf_counter)


class Arrivals:
    """Safe from threads. Each call first takes in the events that have come."""

    def __init__(self, events: FileEvents, max_bytes: float, lose: OnLoss) -> None:
        self.backlog = Backlog()
        self._max_bytes = max_bytes
        self._lose = lose
        self._writes = Writes(events, lose, self._drop_if_empty, self._forget)
        self._lock = threading.Lock()
        self._latest: dict[str, Arrival] = {}  # By path, judged or not.
        self._by_inode: dict[int, Arrival] = {}

    def update(self) -> None:
        """Take in the events, and give up on what has waited too long."""
        with self._lock:
            self._catch_up()
            now = time.perf_counter()
            self._writes.expire_missing(now)
            self._writes.expire_open(now, self._is_unchanged)

    def stamp_of(self, path: str) -> Stamp | None:
        """Return the version of that file that is accounted for."""
        latest = self._latest.get(path)
        return latest.stamp if latest else None

    def is_latest(self, arrival: Arrival) -> bool:
        return self._latest.get(arrival.path) is arrival

    def add_found(self, path: str, judged: JudgedFile | None, was_waiting: bool) -> None:
        """Account for a file that a scan found. `judged` is what the log has under its path."""
        with self._lock:
            self._catch_up()
            self._look(path, judged, was_waiting)

    def forget_all_but(self, listed: Collection[str]) -> None:
        """Drop the files that are gone, so that memory follows the folder's size."""
        missing = [path for path in list(self._latest) if path not in listed]
        for path in missing:
            with self._lock:
                self._catch_up()
                if not read_stamp(path):
                    self._forget(path)

    def prepare(self, arrival: Arrival) -> bool:
        """Give it its content, in its turn. Return False if it is not to be judged now."""
        with self._lock:
            self._catch_up()
            if not arrival.is_closed:
                self._look(arrival.path)
                if arrival.is_continued:
                    return False
            if arrival.content is None and not self._read_late(arrival):
                return False
            content = arrival.content or b""
            arrival.sha256 = hashlib.sha256(content).hexdigest() if content else ""
            may_be_unfilled = not arrival.is_closed and content.endswith(UNFILLED_END)
            if may_be_unfilled and arrival.sha256 != arrival.judged_sha256:
                return not self._postpone(arrival)
            return True

    def postpone(self, arrival: Arrival) -> bool:
        """Give a file that does not decode time to be finished. Return False if it has had it."""
        with self._lock:
            self._catch_up()
            return self._postpone(arrival)

    def close(self) -> None:
        """Count what the next start will not find."""
        with self._lock:
            self._catch_up()
            self._writes.expire_missing(math.inf)
            for arrival in self.backlog.all():
                is_there = self.is_latest(arrival) and read_stamp(arrival.path)
                if not is_there and self.backlog.remove(arrival):
                    self._lose(arrival.path, arrival.arrived, _STOPPED)

    def _catch_up(self) -> None:
        writes = self._writes
        writes.update()
        for path in list(writes.closed):
            self._capture(path)
        touched = writes.touched
        writes.touched = {}
        for path, change in touched.items():
            self._examine(path, change)

    def _examine(self, path: str, change: Change) -> None:
        """Act on an event that came with no write."""
        latest = self._latest.get(path)
        if change is Change.CREATE:  # A link, or a file that is still empty.
            self._look(path)
        elif not latest:
            return  # A scan will find it, and ask the log about it.
        elif change is Change.CLOSE_WRITE and self._awaits_close(latest):
            self._writes.closed.setdefault(path, latest.arrived)
        else:
            self._look(path, is_retouched=change is Change.ATTRIB)

    def _awaits_close(self, arrival: Arrival) -> bool:
        """Return whether it was written before its folder was watched, and is still held."""
        if arrival.is_closed or self._writes.is_open(arrival.path):
            return False
        return arrival.stamp.size > 0 and arrival in self.backlog

    def _drop_if_empty(self, path: str) -> None:
        """Drop a file that was seen before its first write, as its events count it from here on."""
        latest = self._latest.get(path)
        if latest and not latest.is_closed and not latest.stamp.size:
            latest.is_continued = True
            self.backlog.remove(latest)

    def _is_unchanged(self, path: str) -> bool:
        """Return whether the file still has the content that is accounted for."""
        latest = self._latest.get(path)
        stamp = read_stamp(path)
        if not (latest and stamp and stamp.size == latest.stamp.size):
            return False
        content = self._read(path, stamp)
        if content is None:
            return False
        return content == latest.content or hashlib.sha256(content).hexdigest() == latest.sha256

    def _read(self, path: str, stamp: Stamp) -> bytes | None:
        """Return the file's content, or None if it is too large or cannot be read now."""
        if stamp.size <= self._max_bytes:
            with suppress(OSError), Path(path).open("rb") as file:
                return file.read(stamp.size)
        return None

    def _read_early(self, path: str, stamp: Stamp) -> bytes | None:
        return self._read(path, stamp) if self.backlog.has_room(stamp.size) else None

    def _read_late(self, arrival: Arrival) -> bool:
        """Read a file in its turn. Return False if it is lost, or is to be tried again."""
        path = arrival.path
        content = self._read(path, arrival.stamp)
        self._catch_up()
        is_same = self.is_latest(arrival) and read_stamp(path) == arrival.stamp
        if not is_same or self._writes.is_open(path):
            if not arrival.is_continued:
                self._lose(path, arrival.arrived, REPLACED)
            return False
        arrival.content = content
        is_unreadable = content is None and arrival.stamp.size <= self._max_bytes
        return not (is_unreadable and self._postpone(arrival))

    def _postpone(self, arrival: Arrival) -> bool:
        if arrival.is_continued:
            arrival.content = None
            return True
        if not self.is_latest(arrival):
            return False
        if time.perf_counter() < arrival.seen + PATIENCE_SECONDS:
            if not self.backlog.has_room(arrival.stamp.size):
                arrival.content = None
            arrival.is_old = True
            self.backlog.add(arrival, is_held=True)
            return True
        if self._writes.is_open(arrival.path):
            arrival.content = None
            self._lose(arrival.path, arrival.arrived, UNFINISHED)
            return True
        return False

    def _capture(self, path: str) -> None:
        """Queue a file that was closed or renamed into place."""
        stamp = read_stamp(path) if path in self._writes.closed else None
        if not stamp:
            return
        content = self._read_early(path, stamp)
        # After another write or rename, what was read may belong to the next part.
        if path not in self._writes.update() and path in self._writes.closed:
            arrived = self._writes.closed.pop(path)
            self._queue(Arrival(path, stamp, arrived, content, is_closed=True))

    def _look(
        self,
        path: str,
        judged: JudgedFile | None = None,
        was_waiting: bool = False,
        is_retouched: bool = False,
    ) -> None:
        """Queue a file that has changed, though no writer is known to have closed it."""
        stamp = read_stamp(path)
        latest = self._latest.get(path)
        writes = self._writes
        if not stamp or stamp == self.stamp_of(path):
            return
        if path in writes.update() or writes.is_open(path) or path in writes.closed:
            return
        if latest and not stamp.size and latest in self.backlog:
            return  # It is being written again, and the event comes only once it is emptied.
        is_retouched = is_retouched or writes.touched.get(path) is Change.ATTRIB
        if latest and is_retouched and _is_same_file(latest.stamp, stamp):
            latest.stamp = stamp  # It has only been given other times or rights.
            return
        if latest:
            judged = JudgedFile(str(latest.stamp), latest.sha256) if latest.sha256 else None
        # One that was there at the start arrived when the file system says.
        waited = max(time.time() - stamp.changed_ns / 1e9, 0) if was_waiting else 0
        arrival = Arrival(path, stamp, time.perf_counter() - waited, is_old=was_waiting)
        if judged and judged.stamp == str(stamp):
            arrival.sha256 = judged.sha256
            self._remember(arrival)
            return
        if judged and _may_be_judged(judged, stamp, was_waiting):
            arrival.judged_sha256 = judged.sha256
        if waited < _RECENT_SECONDS:
            arrival.content = self._read_early(path, stamp)
        self._queue(arrival)

    def _queue(self, arrival: Arrival) -> None:
        previous = self._latest.get(arrival.path)
        if previous:
            self._replace(previous, arrival)
        original = self._by_inode.get(arrival.stamp.inode)
        if original and original.path != arrival.path and _has_left(original):
            self._rename(original, arrival)
        self._remember(arrival)
        self.backlog.add(arrival, is_held=not arrival.is_closed)

    def _replace(self, previous: Arrival, arrival: Arrival) -> None:
        """Settle what becomes of the version that had this name before."""
        if previous.is_closed and previous.stamp == arrival.stamp:
            arrival.has_own_stamp = False
        if _continues(previous, arrival):
            previous.is_continued = True
            arrival.part = previous.part
            arrival.arrived = previous.arrived
            if not previous.is_closed:
                arrival.judged_sha256 = previous.judged_sha256
                self.backlog.remove(previous)
        elif previous.content is None or _may_be_mixed(previous, arrival):
            if self.backlog.remove(previous):
                self._lose(previous.path, previous.arrived, REPLACED)
            previous.content = None

    def _rename(self, original: Arrival, arrival: Arrival) -> None:
        """Take a renamed file for the same part, which is judged again only if it has a new id."""
        if not _is_same_version(original, arrival):
            if not original.is_closed and _continues(original, arrival):
                self.backlog.remove(original)  # It was seen half-written, under a working name.
            return
        arrival.part = original.part
        may_be_same = original.content in (None, arrival.content) or arrival.content is None
        if may_be_same and self.backlog.remove(original):
            arrival.arrived = original.arrived
            arrival.is_old = original.is_old
            arrival.is_closed |= original.is_closed
        elif Path(original.path).stem == Path(arrival.path).stem:
            arrival.judged_sha256 = original.sha256
        self._forget(original.path)

    def _remember(self, arrival: Arrival) -> None:
        self._forget(arrival.path)
        self._latest[arrival.path] = arrival
        if arrival.stamp.inode:
            self._by_inode[arrival.stamp.inode] = arrival

    def _forget(self, path: str) -> None:
        arrival = self._latest.pop(path, None)
        if not arrival:
            return
        if self._by_inode.get(arrival.stamp.inode) is arrival:
            del self._by_inode[arrival.stamp.inode]
        if arrival.content is None and self.backlog.remove(arrival):
            self._lose(path, arrival.arrived, REPLACED)


class Backlog:
    """First come, first served. But once many wait, the newest few go before the rest."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._held = OrderedDict[Arrival, float]()  # Each with the time at which it is due.
        self._fresh = OrderedDict[Arrival, float]()
        self._old = OrderedDict[Arrival, float]()
        self._bytes = 0

    def __len__(self) -> int:
        return len(self._held) + len(self._fresh) + len(self._old)

    def __contains__(self, arrival: Arrival) -> bool:
        with self._changed:
            return arrival in self._held or arrival in self._fresh or arrival in self._old

    def all(self) -> list[Arrival]:
        with self._changed:
            return [*self._old, *self._fresh, *self._held]

    def has_room(self, size: int) -> bool:
        """Return whether so many more bytes may wait in memory."""
        return self._bytes + size <= _MAX_BYTES

    def add(self, arrival: Arrival, is_held: bool) -> None:
        """Queue it. If it is held, its turn comes only after a while."""
        with self._changed:
            self._bytes += _weight(arrival)
            if is_held:
                self._held[arrival] = time.perf_counter() + _HOLD_SECONDS
            else:
                self._line_up(arrival)
            self._changed.notify()

    def remove(self, arrival: Arrival) -> bool:
        """Return whether it was still waiting."""
        with self._changed:
            if arrival not in self:
                return False
            for lane in (self._held, self._fresh, self._old):
                lane.pop(arrival, None)
            self._bytes -= _weight(arrival)
            return True

    def take(self, timeout: float) -> Arrival | None:
        """Remove and return the next to be judged, or None if none is due in about that time."""
        with self._changed:
            self._release_due()
            if not (self._fresh or self._old):
                self._changed.wait(timeout)
            arrival = next(iter(self._fresh or self._old), None)
            if arrival:
                self.remove(arrival)
            return arrival

    def _release_due(self) -> None:
        now = time.perf_counter()
        while self._held and next(iter(self._held.values())) <= now:
            arrival, _ = self._held.popitem(last=False)
            self._line_up(arrival)

    def _line_up(self, arrival: Arrival) -> None:
        lane = self._old if arrival.is_old else self._fresh
        lane[arrival] = 0
        if len(self._fresh) > _MAX_FRESH:
            overtaken, _ = self._fresh.popitem(last=False)
            self._old[overtaken] = 0


def _weight(arrival: Arrival) -> int:
    return 0 if arrival.content is None else max(len(arrival.content), _MIN_BYTES)


def _is_same_file(before: Stamp, after: Stamp) -> bool:
    return (before.inode, before.size) == (after.inode, after.size)


def _may_be_judged(judged: JudgedFile, stamp: Stamp, was_waiting: bool) -> bool:
    """Return whether a file with another stamp is no new part, if its content is the same."""
    has_same_time_and_size = f"{judged.stamp}-".startswith(f"{stamp.modified_ns}-{stamp.size}-")
    # A folder may be copied or restored while no server runs.
    return has_same_time_and_size or (was_waiting and bool(judged.sha256))


def _may_be_mixed(previous: Arrival, arrival: Arrival) -> bool:
    """Return whether `previous` may have been read while one frame was written over another."""
    is_unsettled = not previous.is_closed and previous.sha256 is None
    return is_unsettled and previous.stamp.inode == arrival.stamp.inode


def _has_left(arrival: Arrival) -> bool:
    """Return whether its file no longer has that name."""
    in_its_place = read_stamp(arrival.path)
    return not in_its_place or in_its_place.inode != arrival.stamp.inode


def _is_same_version(original: Arrival, arrival: Arrival) -> bool:
    # With no events, a deletion goes unseen, and the next file may be given its inode.
    has_same_time = original.stamp.modified_ns == arrival.stamp.modified_ns
    return _is_same_file(original.stamp, arrival.stamp) and (arrival.is_closed or has_same_time)


def _continues(previous: Arrival, arrival: Arrival) -> bool:
    """Return whether `previous` was only the start of `arrival`, read during its writing."""
    before = previous.content
    after = arrival.content
    if previous.stamp.inode != arrival.stamp.inode:
        return False
    if before is None or after is None:
        is_unjudged = not previous.is_closed and previous.sha256 is None
        has_grown = previous.stamp.size < arrival.stamp.size
        return is_unjudged and (has_grown or previous.stamp == arrival.stamp)
    written = before.rstrip(b"\0")
    if previous.is_closed:
        return before not in (b"", after) and after.startswith(written)
    return after[_HEADER_BYTES:].startswith(written[_HEADER_BYTES:])
