"""An operator's check with physical samples. After one that fails, no part passes."""

import threading
from collections import deque
from contextlib import suppress
from typing import Any

from coach_runtime.errors import CoachError
from coach_runtime.station.alarms import Problem, new_event
from coach_runtime.station.log.history import latest_events
from coach_runtime.station.log.records import Record
from coach_runtime.station.log.writer import PartLog
from coach_runtime.station.parts import JudgedPart

MAX_SAMPLES = 50  # Of each kind.
_KINDS = {"ok": "good", "nok": "faulty"}
_OUTCOMES = {"ok": "passed", "nok": "was rejected", "error": "could not be judged"}
_FAILED = (
    "The check with samples failed, so no part passes. Check the lamp, the lens, the job and the "
    "samples, then run it again."
)


class SampleCheck:
    """Any thread may call it. Each part is given to `admit`, and with its verdict to `settle`."""

    def __init__(self, log: PartLog) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._to_come = deque[str]()  # The right verdict on each.
        self._under_way: list[JudgedPart] = []
        self._count = 0
        self._user = ""
        self._last: dict[str, Any] = {}  # The event of the last check that ended.
        self._unlogged: list[dict[str, Any]] = []
        with suppress(CoachError):  # The log reports its own faults.
            self._last = next(reversed(latest_events(log.folder, "check")), {})

    @property
    def stops_parts(self) -> bool:
        """Whether the last check failed. The next one needs its triggers all the same."""
        return self._last.get("topic") == "failed" and not self._to_come

    @property
    def problems(self) -> list[Problem]:
        if not self.stops_parts:
            return []
        return [Problem("samples", f"{_FAILED} {self._last['message']}", stops_parts=True)]

    def begin(self, good: int, faulty: int, user: str) -> None:
        """Take the next parts for samples, the good ones first."""
        with self._lock:
            self._to_come = deque(["ok"] * good + ["nok"] * faulty)
            self._under_way = []
            self._count = good + faulty
            self._user = user

    def cancel(self) -> None:
        with self._lock:
            self._to_come.clear()
            self._under_way = []

    def admit(self, part: JudgedPart) -> None:
        """Make a part the next sample, or an `error` if the last check failed."""
        if part.is_by_hand:
            return
        with self._lock:
            if self._to_come:
                part.expected = self._to_come.popleft()
                self._under_way.append(part)
            elif self.stops_parts:
                part.fault = _FAILED

    def settle(self, part: JudgedPart) -> None:
        """End the check at a sample's wrong verdict, or at the last right one. It never waits."""
        with self._lock:
            if not part.expected or part not in self._under_way:
                return
            self._under_way.remove(part)
            result = part.result
            if result.verdict != part.expected:
                outcome = f"A {_KINDS[part.expected]} sample {_OUTCOMES[result.verdict]}."
                self._end("failed", f"{outcome} {result.reason}")
            elif not (self._to_come or self._under_way):
                self._end("passed", f"All {self._count} samples were judged rightly.")

    def log_outcomes(self) -> None:
        with self._lock:
            events, self._unlogged = self._unlogged, []
        if events:
            self._log.add(Record(events=events))

    def state(self) -> dict[str, Any]:
        """Return which sample is next, if a check is under way, and how the last one ended."""
        with self._lock:
            last = self._last
            ended = last and {"passed": last["topic"] == "passed", "time": last["time"]}
            return {
                "next": _KINDS[self._to_come[0]] if self._to_come else None,
                "number": self._count - len(self._to_come) + 1,
                "samples": self._count,
                "last": ended | {"message": last["message"]} if last else None,
            }

    def _end(self, outcome: str, message: str) -> None:
        self._last = new_event("check", outcome, message, self._user)
        self._unlogged.append(self._last)
        self._to_come.clear()
        self._under_way = []
