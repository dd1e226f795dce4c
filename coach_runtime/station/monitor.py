"""What the page and Prometheus are told of the parts."""

import io
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, get_args

import numpy as np
import prometheus_client as prometheus

from coach_runtime.images.decoding import open_image
from coach_runtime.images.drawing import shrunk
from coach_runtime.station.live_model import LoadedModel
from coach_runtime.station.part_log import PartLog
from coach_runtime.station.parts import JudgedView
from coach_runtime.verdicts.results import Outcome

_SHOWN = 12
_COUNTED = 1000
_PICTURE_SIDE = 560
_MAX_HELD = 128 * 10**6  # Bytes of the latest parts' files.


@dataclass(frozen=True)
class _Shown:
    number: int
    answer: dict[str, Any]
    views: Sequence[JudgedView]
    is_novel: bool

    @property
    def size(self) -> int:
        return sum(len(view.incoming.content) for view in self.views)


class Monitor:
    def __init__(
        self,
        live: Callable[[], LoadedModel],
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
            ("model_version", "The live version, or 0.", lambda: live().model.version or 0),
            ("queue", "Parts that are waiting or being judged.", queue),
            ("unwritten_rows", "Rows that wait for the log.", lambda: log.unwritten),
            ("problems", "How many problems /health lists.", problems),
            ("silent_seconds", "Since the last part, or since the start.", silence),
            (
                "drift_score",
                "1 or more is drift. NaN: not known.",
                lambda: live().drift().score,
            ),
        ):
            prometheus.Gauge(f"coach_{name}", meaning, registry=registry).set_function(read)
        self._lock = threading.Lock()
        self._numbers = count(1)
        self._latest = deque[_Shown](maxlen=_SHOWN)
        self._window = deque[tuple[str, float]](maxlen=_COUNTED)

    def add(self, answer: dict[str, Any], views: Sequence[JudgedView], is_novel: bool) -> None:
        self._parts.labels(answer["verdict"]).inc()
        self._seconds.observe(answer["milliseconds"] / 1000)
        self._unlogged.inc(not answer["logged"])
        with self._lock:
            self._window.append((answer["verdict"], answer["milliseconds"]))
            self._latest.append(_Shown(next(self._numbers), answer, views, is_novel))
            while len(self._latest) > 1 and sum(s.size for s in self._latest) > _MAX_HELD:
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
                {"number": one.number, "is_novel": one.is_novel}
                | {name: one.answer.get(name) for name in (*fields, "job", "lot")}
                | {"views": [_describe(view, one.answer) for view in one.views]}
                for one in reversed(latest)
            ],
        }

    def image(self, sha256: str) -> tuple[bytes, str] | None:
        """Return one of the latest parts' files, and the name of the model that judged it."""
        with self._lock:
            views = [view for one in self._latest for view in one.views if view.is_decoded]
        found = next((view for view in views if view.incoming.sha256 == sha256), None)
        return (found.incoming.content, found.loaded.facts["name"]) if found else None

    def picture(self, number: int, place: int) -> bytes | None:
        """Draw a view of one of the latest parts, with what was found, as a JPEG."""
        with self._lock:
            views = next((one.views for one in self._latest if one.number == number), ())
        if not (0 <= place < len(views) and _has_picture(views[place])):
            return None
        result = views[place].result
        image = open_image(views[place].incoming.content, bit_depth=result.bit_depth)
        small, _ = shrunk(image, _PICTURE_SIDE)
        content = io.BytesIO()
        result.draw(small).save(content, "JPEG", quality=80)
        return content.getvalue()


def _has_picture(view: JudgedView) -> bool:
    return view.is_decoded and bool(view.incoming.content)


def _describe(view: JudgedView, answer: dict[str, Any]) -> dict[str, Any]:
    own = answer.get("views", {}).get(view.name, answer)
    about = {name: own[name] for name in ("verdict", "reason", "image_sha256")}
    return about | {"name": view.name, "has_picture": _has_picture(view)}
