"""The signals between a PLC and the station, whichever protocol carries them.

OK is raised in one place, `_tell`: for a part whose frames came after its trigger, within the
deadline, with no other trigger since.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from coach_runtime.station.alarms import Loop, Problem
from coach_runtime.station.cameras.base import Camera
from coach_runtime.station.deadline import Deadline
from coach_runtime.station.jobs import NO_JOB
from coach_runtime.station.live_model import LoadedModel
from coach_runtime.station.parts import JudgedPart, JudgedView
from coach_runtime.station.station import Station
from coach_runtime.station.symptoms import RUN

_BEAT_SECONDS = 0.5
_TICK_SECONDS = 0.05
_CAMERA_MARGIN = 0.005  # A camera gives up so much sooner, so that the verdict has its reason.
_SILENCE_SECONDS = 10  # Of the heartbeat after a run of errors. Then the PLC may try again.
_WHILE_BUSY = "A trigger came while the station was busy. Wait until Busy is low."
_UNACKNOWLEDGED = "The last result was not acknowledged. Raise ResultAck before the next trigger."
_STALLED = (
    "A model or a camera is still at work on a part that missed the deadline. If that lasts, "
    "restart the station."
)


class Signals(NamedTuple):
    """What the PLC reads. The first seven are Modbus's discrete inputs, in their order."""

    ready: bool
    busy: bool
    result_valid: bool
    ok: bool
    nok: bool
    error: bool
    heartbeat: bool
    job: int
    result_count: int


class _Triggered(NamedTuple):
    part: JudgedPart
    models: Mapping[str, LoadedModel]  # The versions that were live at the trigger.


class Handshake:
    """Any thread may call it, and no call waits for a part."""

    def __init__(self, station: Station, deadline: Deadline, cameras: Mapping[str, Camera]) -> None:
        self.on_change: list[Callable[[], None]] = []
        self.loops: list[Loop] = [self._judge_all, self._beat]
        self.loops += [camera.run for camera in cameras.values()]
        self._name = station.name
        self._jobs = station.jobs
        self._samples = station.samples
        self._deadline = deadline
        self._cameras = cameras
        self._workers = ThreadPoolExecutor(max(len(cameras), 1))  # Callers of HTTP have others.
        self._changed = threading.Condition()
        self._pending = deque[_Triggered]()
        self._told: JudgedPart | None = None  # Until it is acknowledged.
        self._triggers = 0
        self._results = 0
        self._late: list[Future[JudgedView]] = []
        self._errors_in_a_row = 0
        self._silent_until = 0.0
        self._heartbeat = False

    @property
    def waiting(self) -> int:
        return len(self._pending)

    @property
    def problems(self) -> list[Problem]:
        number = self._jobs.wanted
        needed = self._jobs.places.get(number, {})
        own = {"job": self._jobs.fault(number), "deadline": self._is_stalled and _STALLED}
        problems = [Problem(topic, text, stops_parts=True) for topic, text in own.items() if text]
        for view, camera in self._cameras.items():
            if fault := camera.fault:
                problems.append(Problem(f"camera {view}", fault, stops_parts=view in needed))
        return problems

    def signals(self) -> Signals:
        number = self._jobs.wanted
        is_loaded = self._jobs.find(number) is not None
        with self._changed:
            verdict = self._told.result.verdict if self._told else None
            return Signals(
                ready=is_loaded and not self._cannot_judge,
                busy=bool(self._pending),
                result_valid=bool(verdict),
                ok=verdict == "ok",
                nok=verdict in ("nok", "error"),
                error=verdict == "error" or (not verdict and bool(self._jobs.fault(number))),
                heartbeat=self._heartbeat,
                job=number if is_loaded else NO_JOB,
                result_count=self._results,
            )

    def want_job(self, number: int) -> None:
        self._jobs.want(number)
        self._notify()

    def trigger(self, part_id: str | None = None, lot: str | None = None) -> None:
        number = self._jobs.wanted
        part = JudgedPart(part_id, job=number, lot=lot)
        models = self._jobs.find(number)
        self._samples.admit(part)
        with self._changed:
            self._triggers += 1
            part.part_id = (
                part_id or f"{self._name}-{datetime.now(UTC):%Y%m%d-%H%M%S}-{self._triggers}"
            )
            if self._pending:
                # The PLC would take the earlier part's result for this one's.
                part.fault = _WHILE_BUSY
                self._pending[0].part.fault = self._pending[0].part.fault or _WHILE_BUSY
            elif self._told:
                part.fault = _UNACKNOWLEDGED
            elif self._is_stalled:
                part.fault = _STALLED
            elif not models:
                part.fault = self._jobs.why_not_loaded(number)
            self._told = None
            self._pending.append(_Triggered(part, models or {}))
            self._changed.notify()
        self._notify()

    def acknowledge(self) -> None:
        with self._changed:
            told, self._told = self._told, None
            if told:
                self._deadline.log_acknowledgement(told)
        self._notify()

    @property
    def _is_stalled(self) -> bool:
        return not all(one.done() for one in self._late)

    @property
    def _cannot_judge(self) -> bool:
        return self._samples.stops_parts or any(one.stops_parts for one in self.problems)

    def _judge_all(self, stop: threading.Event) -> None:
        while not stop.is_set() or self._pending:
            with self._changed:
                if not self._changed.wait_for(lambda: self._pending, _TICK_SECONDS):
                    continue
                part, models = self._pending[0]
            if not part.fault:
                end = part.arrived + self._deadline.seconds - _CAMERA_MARGIN
                takes = {view: partial(self._cameras[view].take, part, end) for view in models}
                self._late = self._deadline.judge(part, models, takes, self._workers)
            while not self._tell(part):
                pass  # Its verdict has become `error`, which is logged first too.
            self._notify()
        self._workers.shutdown(wait=False)

    def _tell(self, part: JudgedPart) -> bool:
        """Log the verdict, and then show it to the PLC. Return False if it changed meanwhile."""
        logged_fault = part.fault
        self._deadline.log_verdict(part)
        with self._changed:
            if self._deadline.fail_if_late(part) or part.fault != logged_fault:
                return False
            self._pending.popleft()
            self._results += 1
            self._told = None if self._pending else part
            self._deadline.finish(part)
            self._errors_in_a_row = (self._errors_in_a_row + 1) * (part.result.verdict == "error")
            is_failing = self._errors_in_a_row >= RUN
            self._silent_until = time.monotonic() + _SILENCE_SECONDS * is_failing
        return True

    def _beat(self, stop: threading.Event) -> None:
        next_beat = 0.0
        while not stop.wait(_TICK_SECONDS):
            now = time.monotonic()
            if now >= max(next_beat, self._silent_until) and not self._cannot_judge:
                self._heartbeat = not self._heartbeat
                next_beat = now + _BEAT_SECONDS - _TICK_SECONDS / 2
            self._notify()

    def _notify(self) -> None:
        for listener in self.on_change:
            listener()


class Inputs:
    """What one link's PLC writes. It turns levels into edges, as many PLCs write in every cycle."""

    def __init__(self, handshake: Handshake) -> None:
        self.trigger = False
        self.result_ack = False
        self.part_id = ""
        self.lot = ""
        self._handshake = handshake

    def write(self, trigger: bool, result_ack: bool) -> None:
        if result_ack and not self.result_ack:
            self._handshake.acknowledge()
        if trigger and not self.trigger:
            self._handshake.trigger(self.part_id.strip() or None, self.lot.strip() or None)
        self.trigger = trigger
        self.result_ack = result_ack
