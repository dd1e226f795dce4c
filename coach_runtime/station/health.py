"""What `/health` reports."""

import threading
from typing import NamedTuple

_MAX_ERRORS = 5  # In a row. Fewer may be odd parts, and these are the camera or the caller.


class Problem(NamedTuple):
    message: str
    stops_parts: bool = False  # Whether the next part is unlikely to get ok or nok.


class ErrorRun:
    """The errors since the last part that could be judged."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._count, self._reason = 0, ""

    def add(self, verdict: str, reason: str) -> None:
        with self._lock:
            self._count = self._count + 1 if verdict == "error" else 0
            self._reason = reason

    @property
    def problems(self) -> list[Problem]:
        with self._lock:
            if self._count < _MAX_ERRORS:
                return []
            message = f"The last {self._count:,} parts could not be judged. {self._reason}"
        return [Problem(message, stops_parts=True)]
