"""Judges, logs and counts each part, however it arrived."""

import hashlib
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Protocol

import prometheus_client as prometheus
from PIL import Image

from coach_runtime.errors import InputError, TooLarge
from coach_runtime.images.decoding import read_header
from coach_runtime.models.folder import log
from coach_runtime.station.health import ErrorRun, Problem
from coach_runtime.station.live_model import LiveModel, Loaded
from coach_runtime.station.log_database import DRIFT_COLUMNS, PART_COLUMNS, Record
from coach_runtime.station.log_format import encode_result
from coach_runtime.station.log_history import find_parts
from coach_runtime.station.marks import Marks, TrueVerdict
from coach_runtime.station.monitor import Monitor
from coach_runtime.station.part_log import PartLog
from coach_runtime.station.repeats import REMEMBERED, RecentFrames, hash_pixels
from coach_runtime.verdicts.drift import Drift
from coach_runtime.verdicts.results import Verdict

Answer = dict[str, Any]
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2", "": ".bin"}
_REPEATED = (
    "The frame has the same pixels as that of an earlier part, so the camera may be frozen. "
    "Check the camera and its trigger."
)


@dataclass(frozen=True)
class Limits:
    megabytes: float
    megapixels: float
    queue: int

    def require_bytes(self, count: int) -> None:
        if count > self.megabytes * 1e6:
            raise TooLarge(
                f"It is over the limit of {self.megabytes:g} MB. Send less, or raise "
                "--max-megabytes."
            )

    def require_pixels(self, size_wh: tuple[int, int]) -> None:
        if size_wh[0] * size_wh[1] > self.megapixels * 1e6:
            raise TooLarge(
                f"The image has {size_wh[0]} x {size_wh[1]} pixels, over the limit of "
                f"{self.megapixels:g} megapixels. Send less, or raise --max-megapixels."
            )


class Busy(Exception):
    """The queue is full."""


@dataclass
class Part:
    part_id: str | None
    content: bytes = b""  # An image file's.
    file: str | None = None  # In the watched folder.
    file_stamp: str | None = None
    arrived: float = field(default_factory=time.perf_counter)
    format: str = ""  # Once its header has been read.
    is_by_hand: bool = False  # A person's try, which is not from the camera.
    identity: object = None  # What makes it the same part as an earlier one, if not its id.
    is_in_folder: bool = False  # Whether the watched folder still has this version of the file.
    pixel_hash: str | None = None  # Once it is decoded, unless it may repeat a frame.


class Source(Protocol):
    """Where parts wait before they reach the station."""

    @property
    def waiting(self) -> int: ...

    @property
    def problems(self) -> list[Problem]: ...


class Station:
    def __init__(self, live: LiveModel, part_log: PartLog, limits: Limits) -> None:
        self.live, self.log, self.limits, self.monitor = live, part_log, limits, Monitor()
        self.sources: list[Source] = []
        self._frames, self._errors = RecentFrames(part_log.latest_frames(REMEMBERED)), ErrorRun()
        self.calls = live.loaded.model.batch_calls
        self.workers = ThreadPoolExecutor(self.calls)
        self._lock = threading.Lock()
        self._waiting = 0  # The parts in hand.
        self._requests = 0  # Those of them that came by HTTP.
        for name, meaning, read in (
            ("model_version", "The live version, or 0.", lambda: live.loaded.facts["version"] or 0),
            ("queue", "Parts that are waiting or being judged.", lambda: self.waiting),
            ("unwritten_rows", "Rows that wait for the log.", lambda: len(part_log.waiting)),
            ("problems", "How many problems /health lists.", lambda: len(self.problems)),
            (
                "drift_score",
                "1 or more is drift. NaN: not known.",
                lambda: live.loaded.drift.now().score,
            ),
        ):
            gauge = prometheus.Gauge(f"coach_{name}", meaning, registry=self.monitor.registry)
            gauge.set_function(read)

    @property
    def waiting(self) -> int:
        return self._waiting + sum(source.waiting for source in self.sources)

    @property
    def problems(self) -> list[Problem]:
        problems = self._errors.problems
        if self._requests >= self.limits.queue:
            message = "The queue is full, so requests get 503. Send fewer at once."
            problems.append(Problem(message, stops_parts=True))
        for source in self.sources:
            problems += source.problems
        messages = (self.live.error, *self.log.problems)
        return problems + [Problem(message) for message in messages if message]

    @contextmanager
    def queued(self, is_request: bool = True) -> Iterator[None]:
        """Count a part as under way. Raise Busy for a request that finds the queue full."""
        with self._lock:
            if is_request and self._requests >= self.limits.queue:
                raise Busy(
                    f"The queue is full, with {self.limits.queue} requests. Send it again, or "
                    "raise --max-queue."
                )
            self._waiting += 1
            self._requests += is_request
        try:
            yield
        finally:
            with self._lock:
                self._waiting -= 1
                self._requests -= is_request

    def admit(self, part: Part) -> None:
        """Raises TooLarge, at the cost of reading a header."""
        try:
            part.format, size = read_header(part.content)
        except TooLarge:
            raise
        except InputError:
            return  # Its verdict will say so.
        self.limits.require_pixels(size)

    def inspect(self, part: Part, loaded: Loaded, image: Image.Image | None = None) -> Answer:
        """Run it in `workers`. `image` is the part's content, if that is decoded already."""
        model = loaded.model
        try:
            image = image or model.reader.open(part.content)
            # Alone, a part gets every core. Side by side, each is quicker on cores of its own.
            calls = model.batch_calls if self._waiting > 1 else 1
            is_repeat = self._is_repeat(part, image)
            result = model.inspect_decoded(image, calls)
            if is_repeat and result.verdict == "ok":
                result = model.error(_REPEATED)
            return self._record(part, loaded, result, image)
        except InputError as error:
            return self._record(part, loaded, model.error(str(error)))
        except Exception as error:  # The caller must get a verdict, and it must not be ok.
            log.exception("A part could not be judged: %r", error)
            return self.refuse(part, f"It could not be judged: {error!r:.300}")

    def _is_repeat(self, part: Part, image: Image.Image) -> bool:
        """Whether another part showed this frame first. With no id, a retry looks the same."""
        if part.is_by_hand or not part.part_id:
            return False
        part.pixel_hash = hash_pixels(image)
        return self._frames.is_repeat(part.pixel_hash, part.identity or part.part_id)

    def refuse(self, part: Part, cause: str) -> Answer:
        loaded = self.live.loaded
        return self._record(part, loaded, loaded.model.error(cause))

    def _record(
        self, part: Part, loaded: Loaded, result: Verdict, image: Image.Image | None = None
    ) -> Answer:
        is_novel, window = loaded.drift.add(result)
        answer = result.to_dict() | {
            "part_id": part.part_id,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "image_sha256": hashlib.sha256(part.content).hexdigest() if part.content else None,
            "milliseconds": round(1000 * (time.perf_counter() - part.arrived), 2),
        }
        record = _make_record(part, answer, loaded, window)
        answer["logged"] = self.log.add(record, part.content, _suffix(part.format), is_novel)
        if not part.is_by_hand:
            self._errors.add(result.verdict, result.reason)
        self.monitor.add(answer, result, part.content if image else b"", is_novel)
        return answer

    def mark(self, image_sha256: str, verdict: TrueVerdict, by: str) -> bool:
        """An operator's own verdict. False if that image is no longer held, or was never read."""
        if not (content := self.monitor.image(image_sha256)):
            parts = find_parts(self.log.folder, "", image_sha256)
            kept = (p["image"] for p in parts if p["image"] and p["image_sha256"] == image_sha256)
            if not (path := next(kept, None)):
                return False
            content = path.read_bytes()
        try:
            format_, _ = read_header(content)
        except InputError:
            return False
        Marks(self.log.folder).add(content, _suffix(format_), verdict, by)
        return True


def _make_record(part: Part, answer: Answer, loaded: Loaded, window: Drift | None) -> Record:
    fields = answer | {
        "result": encode_result(answer),
        "file": part.file,
        "file_stamp": part.file_stamp,
        "pixel_hash": part.pixel_hash,
    }
    row = {name: fields[name] for name in PART_COLUMNS}
    drift = None
    if window:
        fields |= window.to_dict()
        drift = {name: fields[name] for name in DRIFT_COLUMNS}
    return Record(row, loaded.facts, drift, part.is_in_folder)


def _suffix(format_: str) -> str:
    return _SUFFIXES.get(format_, f".{format_.lower()}")
