"""What the page and Prometheus are told of the parts."""

import io
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any, get_args

import numpy as np
import prometheus_client as prometheus

from coach_runtime.images.decoding import open_image
from coach_runtime.images.drawing import shrunk
from coach_runtime.station.live_model import LiveModel
from coach_runtime.station.part_log import PartLog
from coach_runtime.verdicts.results import Outcome, Verdict

_SHOWN = 12
_COUNTED = 1000
_PICTURE_SIDE = 560
_MAX_HELD = 128 * 10**6  # Bytes of the latest parts' files.


@dataclass(frozen=True)
class _Shown:
    number: int
    answer: dict[str, Any]
    result: Verdict
    image: bytes  # Empty if it cannot be read.
    is_novel: bool


class Monitor:
    def __init__(
        self,
        live: LiveModel,
        log: PartLog,
        queue: Callable[[], int],
        problems: Callable[[], int],
        silence: Callable[[], float],
    ) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._parts = prometheus.Counter(
            "coach_parts", "Parts, by verdict.", ["verdict"], registry=registry
        )
        for verdict in get_args(Outcome):
            self._parts.labels(verdict)
        self._seconds = prometheus.Histogram(
            "coach_inspection_seconds", "From an image's arrival to its verdict.", registry=registry
        )
        self._unlogged = prometheus.Counter(
            "coach_unlogged_parts",
            "Parts that could not be logged before their answer.",
            registry=registry,
        )
        for name, meaning, read in (
            ("model_version", "The live version, or 0.", lambda: live.loaded.model.version or 0),
            ("queue", "Parts that are waiting or being judged.", queue),
            ("unwritten_rows", "Rows that wait for the log.", lambda: log.unwritten),
            ("problems", "How many problems /health lists.", problems),
            ("silent_seconds", "Since the last part, or since the start.", silence),
            (
                "drift_score",
                "1 or more is drift. NaN: not known.",
                lambda: live.loaded.drift().score,
            ),
        ):
            prometheus.Gauge(f"coach_{name}", meaning, registry=registry).set_function(read)
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._latest = deque[_Shown](maxlen=_SHOWN)
        self._window = deque[tuple[str, float]](maxlen=_COUNTED)

    def add(self, answer: dict[str, Any], result: Verdict, image: bytes, is_novel: bool) -> None:
        self._parts.labels(result.verdict).inc()
        self._seconds.observe(answer["milliseconds"] / 1000)
        self._unlogged.inc(not answer["logged"])
        with self._lock:
            self._window.append((result.verdict, answer["milliseconds"]))
            self._latest.append(_Shown(next(self._numbers), answer, result, image, is_novel))
            while len(self._latest) > 1 and sum(len(s.image) for s in self._latest) > _MAX_HELD:
                self._latest.popleft()

    def status(self) -> dict[str, Any]:
        with self._lock:
            window = list(self._window)
            latest = list(self._latest)
        counts = Counter(verdict for verdict, _ in window)
        times = [ms for verdict, ms in window if verdict != "error"]
        p50, p99 = np.percentile(times, [50, 99]).tolist() if times else (None, None)
        fields = ("time", "part_id", "verdict", "score", "reason", "model_version", "image_sha256")
        return {
            "counts": {verdict: counts[verdict] for verdict in get_args(Outcome)},
            "milliseconds": {"p50": p50, "p99": p99},
            "parts": [
                {"number": one.number, "has_picture": bool(one.image), "is_novel": one.is_novel}
                | {name: one.answer[name] for name in fields}
                for one in reversed(latest)
            ],
        }

    def image(self, sha256: str) -> bytes:
        """Return the file of one of the latest parts, or nothing."""
        with self._lock:
            return next((s.image for s in self._latest if s.answer["image_sha256"] == sha256), b"")

    def picture(self, number: int) -> bytes | None:
        """Draw one of the latest parts, with what was found, as a JPEG."""
        with self._lock:
            one = next((one for one in self._latest if one.number == number), None)
        if not (one and one.image):
            return None
        image = open_image(one.image, bit_depth=one.result.bit_depth)
        small, _ = shrunk(image, _PICTURE_SIDE)
        content = io.BytesIO()
        one.result.draw(small).save(content, "JPEG", quality=80)
        return content.getvalue()
