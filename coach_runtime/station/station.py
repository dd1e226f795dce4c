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
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from PIL import Image

from coach_runtime.errors import CoachError, InputError, TooLarge
from coach_runtime.images.decoding import read_header
from coach_runtime.models.folder import log
from coach_runtime.station.alarms import Alarms, Loop, Problem, new_event
from coach_runtime.station.jobs import Jobs
from coach_runtime.station.live_model import LiveModel, LoadedModel
from coach_runtime.station.log.database import KeptImage
from coach_runtime.station.log.history import drift_windows, latest_events
from coach_runtime.station.log.records import Record
from coach_runtime.station.log.writer import PartLog
from coach_runtime.station.parts import Answer, IncomingImage, JudgedPart, JudgedView, suffix_of
from coach_runtime.station.samples import SampleCheck
from coach_runtime.station.symptoms import Symptoms
from coach_runtime.verdicts.drift import CALM_WINDOWS

_WATCH_SECONDS = 0.4
_REMEMBERED_FRAMES = 1000  # Far more than a camera has buffers.
_REPEATED = (
    "The frame has the same pixels as that of an earlier part, so the camera may be frozen. "
    "Check the camera and its trigger."
)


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

    def __init__(self, name: str, jobs: Jobs, part_log: PartLog, limits: Limits) -> None:
        self.name = name
        self.jobs = jobs
        self.on_record: list[Callable[[JudgedPart, Record], None]] = []
        self.on_close: list[Callable[[], None]] = []  # Called while the log is still open.
        self.marks_folder: Callable[[str], Path] = lambda model: part_log.folder
        self.log = part_log
        self.limits = limits
        self.sources: list[Source] = []
        self.worker_count = self.live.loaded.model.batch_calls
        self.workers = ThreadPoolExecutor(self.worker_count)
        self._lock = threading.Lock()
        self._queued = 0
        self._requests = 0  # Those of the queued parts that count towards the limit.
        self._first_seen = OrderedDict[str, object]()  # The latest frames, each with its part.
        for pixel_hash, part_id in part_log.latest_frames(_REMEMBERED_FRAMES):
            self._remember_frame(pixel_hash, part_id)
        self.alarms = Alarms(part_log)
        self.samples = SampleCheck(part_log)
        self.symptoms = Symptoms(limits.silent_seconds)
        self._serving: dict[str, str] = {}  # Each model's version, as the log was last told.
        with suppress(CoachError):  # The log reports its own faults.
            self._recall()

    @property
    def live(self) -> LiveModel:
        """The one model, or the first of the job that is loaded."""
        return self.jobs.models[0]

    @contextmanager
    def running(self, on_stop: Callable[[], None]) -> Iterator[None]:
        """Run the station's and its sources' loops. Call `on_stop` as soon as one of them ends."""
        loops: list[Loop] = [self.jobs.maintain, self.log.maintain, self._watch]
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
        self.workers.shutdown()
        for finish in self.on_close:
            finish()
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

        def inspect() -> Answer:
            is_alone = self._queued <= 1
            return self._record_one(
                self.judge("", incoming, loaded or self.live.loaded, is_alone, image)
            )

        return self.workers.submit(inspect)

    def refuse(self, incoming: IncomingImage, cause: str) -> Answer:
        """Log the verdict `error`, without running the model."""
        loaded = self.live.loaded
        return self._record_one(JudgedView("", incoming, loaded, loaded.model.error(cause)))

    def judge(
        self,
        view: str,
        incoming: IncomingImage,
        loaded: LoadedModel,
        is_alone: bool,
        image: Image.Image | None = None,
    ) -> JudgedView:
        """Return the verdict on one image, without logging it. Any failure gives `error`."""
        model = loaded.model
        judged = partial(JudgedView, view, incoming, loaded)
        try:
            image = image or model.reader.open(incoming.pixels or incoming.content)
            is_repeat = self._is_repeat(incoming, image)
            # Alone, an image gets every core. Side by side, each is quicker on cores of its own.
            result = model.inspect_decoded(image, 1 if is_alone else model.batch_calls)
            if is_repeat and (result.verdict == "ok" or view):
                return judged(model.error(_REPEATED), is_decoded=True, has_failed=True)
            return judged(result, is_decoded=True)
        except InputError as error:
            return judged(model.error(str(error)), has_failed=True)
        except Exception as error:  # The caller must get a verdict, and it must not be ok.
            log.exception("A part could not be judged: %r", error)
            return judged(model.error(f"It could not be judged: {error!r:.300}"), has_failed=True)

    def record(self, part: JudgedPart) -> Answer:
        """Log, count and show a part whose verdict stands."""
        seen = [
            (view, *view.loaded.add_to_window(view.result))
            for view in part.views
            if not part.purpose
        ]
        drifts = [(view, drift) for view, _, drift in seen if drift]
        answer = part.answer()
        record = Record.of(part, answer, drifts)
        images = [
            KeptImage(view.name, view.incoming.content, suffix_of(view.incoming.format))
            for view in part.views
            if view.incoming.content
        ]
        part.is_logged = self.log.add(record, images, any(is_novel for _, is_novel, _ in seen))
        self.samples.log_outcomes()
        if not part.purpose:
            self.symptoms.add(answer["verdict"], answer["reason"])
        for view, drift in drifts:
            self.symptoms.add_window(view.loaded.facts["name"], drift.to_dict())
        for listener in self.on_record:
            listener(part, record)
        return answer | {"logged": part.is_logged}

    @property
    def waiting(self) -> int:
        return self._queued + sum(source.waiting for source in self.sources)

    @property
    def problems(self) -> list[Problem]:
        problems = [*self.samples.problems, *self.symptoms.problems()]
        if self._requests >= self.limits.queue:
            message = "The queue is full, so requests get 503. Send fewer at once."
            problems.append(Problem("queue", message, stops_parts=True))
        if failure := self.device_failure:
            problems.append(Problem("device", failure, stops_parts=True))
        for source in self.sources:
            problems += source.problems
        problems += [
            Problem(f"model {one.name}", one.error) for one in self.jobs.models if one.error
        ]
        return problems + [
            Problem(f"log {topic}", text) for topic, text in self.log.problems.items()
        ]

    @property
    def device_failure(self) -> str:
        return max(one.loaded.model.device_failure for one in self.jobs.models)

    def _require_working_device(self) -> None:
        """Raise SetupError if a GPU fails a second time. Only a new process can use it."""
        for model in (one.loaded.model for one in self.jobs.models):
            if model.device_failure:
                model.warm_up()

    def _recall(self) -> None:
        """Take up from the log what a restart must not wipe."""
        folder = self.log.folder
        self._serving = {row["topic"]: row["message"] for row in latest_events(folder, "model")}
        for model in self.jobs.models:
            for window in drift_windows(folder, CALM_WINDOWS, model.name):
                self.symptoms.add_window(model.name, window)

    def _watch(self, stop: threading.Event) -> None:
        """Raise and end alarms, and log each change of model, until `stop` or a lost GPU."""
        while True:
            self.alarms.update([*self.problems, *self.symptoms.warnings()])
            for name, title in {one.name: one.loaded.title for one in self.jobs.models}.items():
                if self._serving.get(name) != title:
                    self._serving[name] = title
                    self.log.add(Record(events=[new_event("model", name, title)]))
            if stop.wait(_WATCH_SECONDS):
                return
            self._require_working_device()

    def _record_one(self, view: JudgedView) -> Answer:
        incoming = view.incoming
        part = JudgedPart(
            incoming.part_id, incoming.arrived, [view], is_by_hand=incoming.is_by_hand
        )
        self.samples.admit(part)
        part.stamp()
        self.samples.settle(part)
        return self.record(part)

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


def _hash_pixels(image: Image.Image) -> str:
    """Hash every pixel, and none of the file's metadata."""
    # SHA-256 of them all would take eight times as long. The sample adds to the CRC's 32 bits.
    checksum = zlib.crc32(image.tobytes())
    sample = image.resize((32, 32), Image.Resampling.NEAREST).tobytes()
    return f"{checksum:08x}{hashlib.sha256(sample).hexdigest()[:16]}"
