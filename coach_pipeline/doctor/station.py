"""Tries what a station's file names: each camera, each job against the deadline, and each link."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from coach_pipeline.doctor.checks import Finding, attempt
from coach_runtime.errors import CoachError, SetupError
from coach_runtime.images.decoding import open_image
from coach_runtime.station import wiring
from coach_runtime.station.cameras.base import Camera
from coach_runtime.station.deadline import Deadline
from coach_runtime.station.handshake import Handshake
from coach_runtime.station.jobs import Jobs
from coach_runtime.station.log.database import Retention
from coach_runtime.station.log.writer import PartLog
from coach_runtime.station.parts import JudgedPart
from coach_runtime.station.station import Limits, Station
from coach_runtime.station.station_file import StationFile, read_station_file

_CONNECT_SECONDS = 15
_PATIENCE_SECONDS = 10  # For a frame or a part, so that a slow one is timed and not cut off.
_PARTS = 5
_SPARE = 0.2  # Of the deadline. With less, a busy moment will miss it.


def examine_station(path: Path) -> Iterator[Finding]:
    try:
        file = read_station_file(path)
    except CoachError as error:
        yield Finding("file", "error", str(error))
        return
    yield Finding("file", "ok", f"{file.name}, with a deadline of {file.deadline_ms:g} ms.")
    with ExitStack() as stack:
        stack.enter_context(_quietly())
        cameras = dict[str, Camera]()
        for name in file.cameras:
            yield attempt(f"camera {name}", _try_camera, file, name, cameras, stack, needed=True)
        log = stack.enter_context(
            closing(PartLog(Path(stack.enter_context(TemporaryDirectory())), Retention(1, 0, 0)))
        )
        station = None
        for number, places in file.jobs.items():
            try:
                station = Station(
                    file.name, Jobs({number: places}, "auto", "auto"), log, Limits(1, 1, 1)
                )
            except CoachError as error:
                yield Finding(f"job {number}", "error", str(error))
            else:
                yield _time_job(station, number, cameras, file.deadline_ms)
        if station and (file.modbus or file.opcua):
            yield attempt("plc", _try_listeners, file, station, needed=True)
        if file.mqtt:
            yield attempt("mqtt", _try_broker, file, needed=True)


def _try_camera(file: StationFile, name: str, working: dict[str, Camera], stack: ExitStack) -> str:
    """Take a frame. The camera then stays connected, in `working`, as long as `stack` lasts."""
    camera = wiring.make_camera(name, file.cameras[name])
    at_first = camera.fault
    stop = threading.Event()
    stack.enter_context(ThreadPoolExecutor(1)).submit(camera.run, stop)
    stack.callback(stop.set)
    _wait_until(lambda: camera.fault != at_first)
    part = JudgedPart(None)
    frame = camera.take(part, part.arrived + _PATIENCE_SECONDS)
    milliseconds = 1000 * (time.perf_counter() - part.arrived)
    width, height = open_image(frame.pixels or frame.content, f"the frame of {name}").size
    working[name] = camera
    return f"It gave a fresh frame of {width} x {height} in {milliseconds:.0f} ms."


def _time_job(
    station: Station, number: int, cameras: Mapping[str, Camera], deadline_ms: float
) -> Finding:
    name = f"job {number}"
    models = station.jobs.find(number) or {}
    if lacking := sorted(models.keys() - cameras.keys()):
        return Finding(name, "note", f"It loads, but has no frame of {lacking[0]} to be timed on.")
    parts = []
    with (
        closing(Deadline(station, 1000 * _PATIENCE_SECONDS)) as patient,
        ThreadPoolExecutor() as pool,
    ):
        for _ in range(_PARTS):
            part = JudgedPart(None, job=number)
            takes = {
                view: partial(cameras[view].take, part, part.arrived + patient.seconds)
                for view in models
            }
            patient.judge(part, models, takes, pool)
            part.stamp()
            parts.append(part)
    times = [part.milliseconds for part in parts]
    took = f"A part takes {median(times):.0f} ms, and at worst {max(times):.0f}"
    if max(times) > deadline_ms:
        fix = "Raise deadline_ms, train with preset=fast, or lower the camera's resolution."
        return Finding(name, "error", f"{took}, past the deadline of {deadline_ms:g}. {fix}")
    if all(part.result.verdict == "error" for part in parts):
        view = parts[-1].brief()["view"]
        return Finding(
            name, "error", f"Every frame of {view} gets error. {parts[-1].result.reason}"
        )
    if max(times) > (1 - _SPARE) * deadline_ms:
        return Finding(
            name, "note", f"{took}, which leaves little of the deadline of {deadline_ms:g}."
        )
    return Finding(name, "ok", f"{took}, within the deadline of {deadline_ms:g}.")


def _try_listeners(file: StationFile, station: Station) -> str:
    found = []
    with closing(Deadline(station, file.deadline_ms)) as deadline:
        for listener in wiring.make_listeners(file, Handshake(station, deadline, {})):
            listener.close()
            found.append(f"{listener.protocol} can listen on {listener.address}.")
    return " ".join(found)


def _try_broker(file: StationFile) -> str:
    link = wiring.make_mqtt(file)
    assert link
    at_first = link.fault
    with closing(link):
        link.connect()
        _wait_until(lambda: link.fault != at_first)
        if link.fault:
            raise SetupError(link.fault)
    return f"The broker at {link.address} accepts the station."


def _wait_until(condition: Callable[[], bool]) -> None:
    end = time.monotonic() + _CONNECT_SECONDS
    while not condition() and time.monotonic() < end:
        time.sleep(0.02)


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep the station's own messages back, as the findings repeat them."""
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
