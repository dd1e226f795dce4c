"""What the latest parts say of the line: silence, a run of errors or of rejects, and drift."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from coach_runtime.station.alarms import Problem
from coach_runtime.verdicts.drift import CALM_WINDOWS, NEXT_STEP

RUN = 5  # Parts in a row. Fewer may be odd parts, and these are the camera or the process.
_GAPS = 200  # Between the latest parts. They show the line's pace.
_ODD_GAPS = 2  # The longest may be breaks.
_TIMES_THE_GAP = 3
_MIN_SILENCE, _FIRST_SILENCE = 5, 60  # Seconds. The second holds until the pace is known.
_DRIFT_FIX = f"{NEXT_STEP} If the change is meant, have the model trained on new images."


class Symptoms:
    """Any thread may call it."""

    def __init__(self, max_silence: float | None) -> None:
        self.last_part: datetime | None = None
        self._max_silence = max_silence
        self._lock = threading.Lock()
        self._silent_since = time.monotonic()
        self._gaps = deque[float](maxlen=_GAPS)
        self._errors = 0  # In a row.
        self._last_reason = ""
        self._judged = deque[str](maxlen=RUN)
        self._is_rejecting = False
        self._windows: dict[str, deque[Mapping[str, Any]]] = {}  # By model, across its versions.

    def add(self, verdict: str, reason: str) -> None:
        """Take in a part of production."""
        with self._lock:
            if self.last_part:
                self._gaps.append(self.silent_seconds)
            self.last_part = datetime.now(UTC)
            self._silent_since = time.monotonic()
            self._errors = self._errors + 1 if verdict == "error" else 0
            self._last_reason = reason
            if verdict != "error":
                self._judged.append(verdict)
            if self._judged.count(verdict) == RUN:
                self._is_rejecting = verdict == "nok"

    def add_window(self, model: str, window: Mapping[str, Any]) -> None:
        """Take in a row of the log's `drift`."""
        with self._lock:
            self._windows.setdefault(model, deque(maxlen=CALM_WINDOWS)).append(window)

    @property
    def silent_seconds(self) -> float:
        """How long it is since the last part, or since the start."""
        return time.monotonic() - self._silent_since

    def problems(self) -> Iterator[Problem]:
        """Yield those that make the server itself unwell."""
        if self._max_silence and self.silent_seconds > self._max_silence:
            yield self._silence()
        if self._errors >= RUN:
            message = f"The last {self._errors:,} parts could not be judged. {self._last_reason}"
            yield Problem("errors", message, stops_parts=True)

    def warnings(self) -> Iterator[Problem]:
        """Yield those that are only for the operator, as a line may stop or make faulty parts."""
        with self._lock:
            gaps = sorted(self._gaps)[:-_ODD_GAPS]
            windows = {model: list(latest) for model, latest in self._windows.items()}
        usual = max(_TIMES_THE_GAP * gaps[-1], _MIN_SILENCE) if gaps else _FIRST_SILENCE
        if not self._max_silence and self.silent_seconds > usual:
            yield self._silence()
        if self._is_rejecting:
            fix = "Look at them. If they are faulty, check the process. If not, the lamp and lens."
            yield Problem("rejects", f"{RUN} parts or more in a row were rejected. {fix}")
        for model, latest in windows.items():
            if found := [window["message"] for window in latest if window["drifted"]]:
                yield Problem(f"drift {model}", f"Drift in {model}. {found[-1]} {_DRIFT_FIX}")

    def _silence(self) -> Problem:
        seconds = self.silent_seconds
        span = f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:,.0f} minutes"
        fix = "If the line runs, check the camera and its trigger."
        return Problem("silence", f"No part has come for {span}. {fix}")
