"""The watched files that wait for a verdict, and the order in which they get it."""

import threading
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from coach_runtime.station.folder_scan import Stamp

HOLD_SECONDS = 1.0
_MAX_BYTES = 256 * 10**6  # Of files that were read on arrival. Others are read in their turn.
_MIN_BYTES = 4096  # What each is counted as at least, so that their number is bounded too.
_MAX_FRESH = 8  # A new part waits behind no more than this.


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


class Backlog:
    """First come, first served. But once many wait, the newest few go before the rest."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        # Each with the time at which it is due.
        self._held, self._fresh, self._old = (OrderedDict[Arrival, float]() for _ in range(3))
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
        """Whether so many more bytes may wait in memory."""
        return self._bytes + size <= _MAX_BYTES

    def add(self, arrival: Arrival, is_held: bool) -> None:
        """One that is held gets its turn only after HOLD_SECONDS."""
        with self._changed:
            self._bytes += _weight(arrival)
            if is_held:
                self._held[arrival] = time.perf_counter() + HOLD_SECONDS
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
        """The next to be judged, or None if none is due within about that time."""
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
