"""Judges, logs and counts each part, however it arrived.

A source of parts, such as HTTP or a watched folder, does this with each:

    incoming = IncomingImage(part_id, content)
    try:
        with station.queued():
            station.check_size(incoming)
            answer = station.submit(incoming).result()
    except (Busy, TooLarge) as error:
        answer = station.refuse(incoming, str(error))

One that has threads or problems of its own also joins `station.sources`.
"""

import hashlib
import math
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol

from PIL import Image

from coach_runtime.errors import InputError, TooLarge
from coach_runtime.images.decoding import read_header
from coach_runtime.models.folder import log
from coach_runtime.station.live_model import LiveModel, LoadedModel
from coach_runtime.station.log_database import Record
from coach_runtime.station.log_history import find_parts
from coach_runtime.station.marks import Marks, TrueVerdict
from coach_runtime.station.monitor import Monitor
from coach_runtime.station.part_log import PartLog
from coach_runtime.verdicts.results import Verdict

Answer = dict[str, Any]
Loop = Callable[[threading.Event], None]  # It runs in a thread of its own, until the event is set.

_MAX_ERRORS = 5  # In a row. Fewer may be odd parts, and these are the camera or the caller.
_REMEMBERED_FRAMES = 1000  # Far more than a camera has buffers.
_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "JPEG2000": ".jp2", "": ".bin"}
_REPEATED = (
    "The frame has the same pixels as that of an earlier part, so the camera may be frozen. "
    "Check the camera and its trigger."
)


@dataclass
class IncomingImage:
    """An image file's content, and where it came from."""

    part_id: str | None
    content: bytes = b""
    arrived: float = field(default_factory=time.perf_counter)
    is_by_hand: bool = False  # A person's try, which is not from the camera.
    identity: object = None  # What makes it the same part as an earlier one, if not its id.
    file: str | None = None  # In the watched folder.
    file_stamp: str | None = None
    is_in_folder: bool = False  # Whether the watched folder still has this version of the file.
    format: str = ""  # Once its header has been read.
    pixel_hash: str | None = None  # Once it is decoded, unless it may repeat a frame.


class Problem(NamedTuple):
    message: str
    stops_parts: bool = False  # Whether the next part is unlikely to get ok or nok.


class Source(Protocol):
    """Where parts wait before they reach the station."""

    loops: list[Loop]

    @property
    def waiting(self) -> int: ...

    @property
    def problems(self) -> list[Problem]: ...


class Busy(Exception):
    """The queue is full."""


@dataclass(frozen=True)
class Limits:
    megabytes: float
    megapixels: float
    queue: int
    silent_seconds: float | None = None  # With no part for longer, that is a problem.

    def require_bytes(self, count: int) -> None:
        if count > self.megabytes * 1e6:
            raise TooLarge(
                f"It is over the limit of {self.megabytes:g} MB. Send less, or raise "
                "--max-megabytes."
            )


class Station:
    """Any thread may call it."""

    def __init__(self, live: LiveModel, part_log: PartLog, limits: Limits) -> None:
        self.live = live
        self.log = part_log
        self.limits = limits
        self.sources: list[Source] = []
        self.worker_count = live.loaded.model.batch_calls
        self._workers = ThreadPoolExecutor(self.worker_count)
        self._lock = threading.Lock()
        self._queued = 0
        self._requests = 0  # Those of the queued parts that count towards the limit.
        self._errors_in_a_row = 0
        self._last_reason = ""
        self.last_part: datetime | None = None  # When one was last judged, but for tries by hand.
        self._silent_since = time.monotonic()
        self._first_seen = OrderedDict[str, object]()  # The latest frames, each with its part.
        for pixel_hash, part_id in part_log.latest_frames(_REMEMBERED_FRAMES):
            self._remember_frame(pixel_hash, part_id)
        self.monitor = Monitor(
            live,
            part_log,
            lambda: self.waiting,
            lambda: len(self.problems),
            lambda: self.silent_seconds,
        )

    @contextmanager
    def running(self, on_stop: Callable[[], None]) -> Iterator[None]:
        """Run the station's and its sources' loops. Call `on_stop` as soon as one of them ends."""
        loops: list[Loop] = [self.live.follow, self.log.maintain]
        for source in self.sources:
            loops += source.loops
        stop = threading.Event()
        with ThreadPoolExecutor(len(loops)) as pool:
            futures = [pool.submit(loop, stop) for loop in loops]
            try:
                for future in futures:
                    future.add_done_callback(lambda _: on_stop())
                yield
            finally:
                stop.set()
        self._workers.shutdown()
        self.log.close()
        for future in futures:
            future.result()

    @contextmanager
    def queued(self, is_request: bool = True) -> Iterator[None]:
        """Count a part as under way. Raise Busy for a request that finds the queue full."""
        with self._lock:
            if is_request and self._requests >= self.limits.queue:
                raise Busy(
                    f"The queue is full, with {self.limits.queue} requests. Send it again, or "
                    "raise --max-queue."
                )
            self._queued += 1
            self._requests += is_request
        try:
            yield
        finally:
            with self._lock:
                self._queued -= 1
                self._requests -= is_request

    def check_size(self, incoming: IncomingImage) -> None:
        """Read the image's header, and raise TooLarge if it is over the limit."""
        try:
            incoming.format, (width, height) = read_header(incoming.content)
        except TooLarge:
            raise
        except InputError:
            return  # Its verdict will say so.
        if width * height > self.limits.megapixels * 1e6:
            raise TooLarge(
                f"The image has {width} x {height} pixels, over the limit of "
                f"{self.limits.megapixels:g} megapixels. Send less, or raise --max-megapixels."
            )

    def submit(
        self,
        incoming: IncomingImage,
        loaded: LoadedModel | None = None,
        image: Image.Image | None = None,
    ) -> Future[Answer]:
        """Judge and log the image in its turn, by `loaded` or else by the model that is live then.

        Give `image` if `loaded` has decoded it already. Any failure gives the verdict `error`.
        """
        return self._workers.submit(
            lambda: self._inspect(incoming, loaded or self.live.loaded, image)
        )

    def refuse(self, incoming: IncomingImage, cause: str) -> Answer:
        """Log the verdict `error`, without running the model."""
        loaded = self.live.loaded
        return self._record(incoming, loaded, loaded.model.error(cause))

    def mark(self, image_sha256: str, verdict: TrueVerdict, by: str) -> bool:
        """Store an operator's own verdict. Return False if that image is gone or unreadable."""
        content = self.monitor.image(image_sha256) or self._kept_image(image_sha256)
        try:
            format_, _ = read_header(content)
        except InputError:
            return False
        Marks(self.log.folder).add(content, _suffix(format_), verdict, by)
        return True

    @property
    def waiting(self) -> int:
        return self._queued + sum(source.waiting for source in self.sources)

    @property
    def silent_seconds(self) -> float:
        """How long it is since the last part, or since the start."""
        return time.monotonic() - self._silent_since

    @property
    def problems(self) -> list[Problem]:
        problems = []
        if self.silent_seconds > (self.limits.silent_seconds or math.inf):
            message = f"No part has come for {self.silent_seconds:,.0f} seconds."
            problems.append(Problem(f"{message} If the line runs, check the camera and trigger."))
        with self._lock:
            if self._errors_in_a_row >= _MAX_ERRORS:
                message = f"The last {self._errors_in_a_row:,} parts could not be judged."
                problems.append(Problem(f"{message} {self._last_reason}", stops_parts=True))
        if self._requests >= self.limits.queue:
            message = "The queue is full, so requests get 503. Send fewer at once."
            problems.append(Problem(message, stops_parts=True))
        for source in self.sources:
            problems += source.problems
        messages = (self.live.error, *self.log.problems)
        return problems + [Problem(message) for message in messages if message]

    def _inspect(
        self, incoming: IncomingImage, loaded: LoadedModel, image: Image.Image | None
    ) -> Answer:
        model = loaded.model
        try:
            image = image or model.reader.open(incoming.content)
            # Alone, a part gets every core. Side by side, each is quicker on cores of its own.
            calls = model.batch_calls if self._queued > 1 else 1
            is_repeat = self._is_repeat(incoming, image)
            result = model.inspect_decoded(image, calls)
            if is_repeat and result.verdict == "ok":
                result = model.error(_REPEATED)
            return self._record(incoming, loaded, result, is_decoded=True)
        except InputError as error:
            return self._record(incoming, loaded, model.error(str(error)))
        except Exception as error:  # The caller must get a verdict, and it must not be ok.
            log.exception("A part could not be judged: %r", error)
            return self.refuse(incoming, f"It could not be judged: {error!r:.300}")

    def _is_repeat(self, incoming: IncomingImage, image: Image.Image) -> bool:
        """Return whether another part showed this frame first, as from a frozen camera."""
        if incoming.is_by_hand or not incoming.part_id:  # With no id, a retry looks the same.
            return False
        incoming.pixel_hash = _hash_pixels(image)
        part = incoming.identity or incoming.part_id
        return self._remember_frame(incoming.pixel_hash, part) != part

    def _remember_frame(self, pixel_hash: str, part: object) -> object:
        """Return the part that first showed the frame, which is this one if it is new."""
        with self._lock:
            first = self._first_seen.setdefault(pixel_hash, part)
            self._first_seen.move_to_end(pixel_hash)
            if len(self._first_seen) > _REMEMBERED_FRAMES:
                self._first_seen.popitem(last=False)
        return first

    def _record(
        self,
        incoming: IncomingImage,
        loaded: LoadedModel,
        result: Verdict,
        is_decoded: bool = False,
    ) -> Answer:
        content = incoming.content
        is_novel, drift = loaded.add_to_window(result)
        answer = result.to_dict() | {
            "part_id": incoming.part_id,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "image_sha256": hashlib.sha256(content).hexdigest() if content else None,
            "milliseconds": round(1000 * (time.perf_counter() - incoming.arrived), 2),
        }
        record = Record.of(vars(incoming) | answer, loaded.facts, drift)
        answer["logged"] = self.log.add(record, content, _suffix(incoming.format), is_novel)
        if not incoming.is_by_hand:
            with self._lock:
                is_error = result.verdict == "error"
                self._errors_in_a_row = self._errors_in_a_row + 1 if is_error else 0
                self._last_reason = result.reason
                self.last_part = datetime.now(UTC)
                self._silent_since = time.monotonic()
        self.monitor.add(answer, result, content if is_decoded else b"", is_novel)
        return answer

    def _kept_image(self, sha256: str) -> bytes:
        for part in find_parts(self.log.folder, "", sha256):
            if part["image"] and part["image_sha256"] == sha256:
                return bytes(part["image"].read_bytes())
        return b""


def _hash_pixels(image: Image.Image) -> str:
    """Hash every pixel, and none of the file's metadata."""
    # SHA-256 of them all would take eight times as long. The sample adds to the CRC's 32 bits.
    checksum = zlib.crc32(image.tobytes())
    sample = image.resize((32, 32), Image.Resampling.NEAREST).tobytes()
    return f"{checksum:08x}{hashlib.sha256(sample).hexdigest()[:16]}"


def _suffix(format_: str) -> str:
    return _SUFFIXES.get(format_, f".{format_.lower()}")
