"""What the page and Prometheus are told of the parts."""

import io
import threading
from collections import Counter, deque
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import prometheus_client as prometheus

from coach_runtime.images.decoding import open_image
from coach_runtime.images.drawing import shrunk
from coach_runtime.verdicts.results import Verdict

VERDICTS = ("ok", "nok", "error")
_SHOWN, _WINDOW, _PICTURE_SIDE = 12, 1000, 560
_MAX_HELD = 128 * 10**6  # Bytes of the latest parts' files.


@dataclass(frozen=True)
class _Shown:
    number: int
    answer: dict[str, Any]
    result: Verdict
    image: bytes  # Empty if it cannot be read.
    is_novel: bool


class Monitor:
    def __init__(self) -> None:
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._parts = prometheus.Counter(
            "coach_parts", "Parts, by verdict.", ["verdict"], registry=registry
        )
        for verdict in VERDICTS:
            self._parts.labels(verdict)
        self._seconds = prometheus.Histogram(
            "coach_inspection_seconds", "From an image's arrival to its verdict.", registry=registry
        )
        self._unlogged = prometheus.Counter(
            "coach_unlogged_parts",
            "Parts that could not be logged before their answer.",
            registry=registry,
        )
        self._lock, self._numbers = threading.Lock(), count(1)
        self._latest = deque[_Shown](maxlen=_SHOWN)
        self._window = deque[tuple[str, float]](maxlen=_WINDOW)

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
            window, latest = list(self._window), list(self._latest)
        counts = Counter(verdict for verdict, _ in window)
        times = [ms for verdict, ms in window if verdict != "error"]
        p50, p99 = np.percentile(times, [50, 99]).tolist() if times else (None, None)
        fields = ("time", "part_id", "verdict", "score", "reason", "model_version", "image_sha256")
        return {
            "counts": {verdict: counts[verdict] for verdict in VERDICTS},
            "milliseconds": {"p50": p50, "p99": p99},
            "parts": [
                {"number": one.number, "has_picture": bool(one.image), "is_novel": one.is_novel}
                | {name: one.answer[name] for name in fields}
                for one in reversed(latest)
            ],
        }

    def image(self, sha256: str) -> bytes:
        """The file of one of the latest parts, or nothing."""
        with self._lock:
            return next((s.image for s in self._latest if s.answer["image_sha256"] == sha256), b"")

    def picture(self, number: int) -> bytes | None:
        """A JPEG of one of the latest parts. It is drawn only if somebody looks."""
        with self._lock:
            one = next((one for one in self._latest if one.number == number), None)
        if not (one and one.image):
            return None
        picture = one.result.draw(
            shrunk(open_image(one.image, bit_depth=one.result.bit_depth), _PICTURE_SIDE)[0]
        )
        picture.save(content := io.BytesIO(), "JPEG", quality=80)
        return content.getvalue()
