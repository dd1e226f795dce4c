"""Problems, and the alarms that they raise: each is logged, and lasts until its problem ends."""

import secrets
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from coach_runtime.errors import CoachError
from coach_runtime.station.log.history import open_alarms
from coach_runtime.station.log.records import Record
from coach_runtime.station.log.writer import PartLog
from coach_runtime.station.parts import now

Loop = Callable[[threading.Event], None]  # It runs in a thread of its own, until the event is set.


class Problem(NamedTuple):
    topic: str  # It stays the same while the message changes.
    message: str  # What is wrong, and what to do.
    stops_parts: bool = False  # Whether the next part is unlikely to get ok or nok.


class Alarms:
    """Any thread may call it."""

    def __init__(self, log: PartLog) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._problems: dict[str, Problem] = {}
        self._events: dict[str, dict[str, Any]] = {}  # Of the alarms that last, by topic.
        with suppress(CoachError):  # The log reports its own faults.
            self._events = {row["topic"]: row for row in open_alarms(log.folder)}

    def update(self, problems: Iterable[Problem]) -> None:
        """Raise an alarm for each problem that was there last time too, and end the others'."""
        changed = []
        with self._lock:
            earlier = self._problems
            self._problems = {problem.topic: problem for problem in problems}
            for topic in self._events.keys() - self._problems.keys():
                changed.append(self._events.pop(topic) | {"ended": now()})
            for topic in (self._problems.keys() & earlier.keys()) - self._events.keys():
                self._events[topic] = new_event("alarm", topic, self._problems[topic].message)
                changed.append(self._events[topic])
            if changed:
                self._log.add(Record(events=changed))

    def acknowledge(self, key: str, user: str) -> bool:
        """Note that someone has seen an alarm. Return False if it has ended."""
        with self._lock:
            for topic, event in self._events.items():
                if event["key"] == key:
                    self._events[topic] = event | {"acknowledged": now(), "user": user}
                    self._log.add(Record(events=[self._events[topic]]))
                    return True
        return False

    def standing(self) -> list[dict[str, Any]]:
        """Return the alarms that last, with their latest messages, the most urgent first."""
        events = self._events.copy()
        alarms = [
            {name: events[topic].get(name) for name in ("key", "time", "acknowledged")}
            | problem._asdict()
            for topic, problem in self._problems.items()
            if topic in events
        ]
        return sorted(alarms, key=lambda one: (bool(one["acknowledged"]), not one["stops_parts"]))


def new_event(kind: str, topic: str, message: str, user: str | None = None) -> dict[str, Any]:
    """Return a row of the log's `events`, for something that happens now."""
    about = {"kind": kind, "topic": topic, "message": message, "user": user}
    return {"key": secrets.token_hex(8), "time": now(), **about}
