"""Makes the cameras and links that a station's file names. Each needs a library of its own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from coach_runtime.errors import SetupError
from coach_runtime.models.folder import log
from coach_runtime.station.cameras.base import Camera
from coach_runtime.station.cameras.replay import ReplayCamera
from coach_runtime.station.deadline import Deadline
from coach_runtime.station.handshake import Handshake
from coach_runtime.station.links.listener import Listener
from coach_runtime.station.station import Station
from coach_runtime.station.station_file import CameraSettings, StationFile

if TYPE_CHECKING:
    from coach_runtime.station.links.mqtt import MqttLink

# With Python's 5 ms, a PLC's request would wait that long for a thread that logs a part.
_SWITCH_SECONDS = 0.0005
# For each extra of coach, what an exported folder installs in its place.
_PACKAGES = {
    "video": "av",
    "gige": "av PyGObject, and Aravis 0.8 from the system's packages",
    "modbus": "'pymodbus~=3.16.0'",
    "opcua": "asyncua",
    "mqtt": "paho-mqtt",
}


def wire(station: Station, file: StationFile) -> Deadline:
    """Give the station its cameras and links, which run with it."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    deadline = Deadline(station, file.deadline_ms)
    cameras = {name: make_camera(name, settings) for name, settings in file.cameras.items()}
    handshake = Handshake(station, deadline, cameras)
    station.sources.append(handshake)
    station.on_close.append(deadline.close)
    for listener in make_listeners(file, handshake):
        station.sources.append(listener)
        log.info("%s is on %s.", listener.protocol, listener.address)
    if mqtt := make_mqtt(file):
        mqtt.follow(station, handshake)
        station.sources.append(mqtt)
    return deadline


def make_camera(name: str, settings: CameraSettings) -> Camera:
    if settings.kind == "replay":
        return ReplayCamera(name, Path(settings.address))
    if settings.kind == "gige":
        with needing("gige"):
            from coach_runtime.station.cameras.genicam import GenICamCamera
        return GenICamCamera(name, settings)
    with needing("video"):
        from coach_runtime.station.cameras.stream import StreamCamera
    return StreamCamera(name, settings)


def make_listeners(file: StationFile, handshake: Handshake) -> Iterator[Listener]:
    first_job = next(iter(file.jobs))
    if file.modbus:
        with needing("modbus"):
            from coach_runtime.station.links.modbus import ModbusLink
        yield ModbusLink(file.modbus, handshake, first_job)
    if file.opcua:
        with needing("opcua"):
            from coach_runtime.station.links.opcua import OpcUaLink
        yield OpcUaLink(file.opcua, handshake, file.name, first_job)


def make_mqtt(file: StationFile) -> "MqttLink | None":
    if not file.mqtt:
        return None
    with needing("mqtt"):
        from coach_runtime.station.links.mqtt import MqttLink
    return MqttLink(file.mqtt, file.name)


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Turn a failed import into the command that mends it."""
    try:
        yield
    except (ImportError, ValueError) as error:  # PyGObject raises the second, without Aravis.
        raise SetupError(
            f"The station lacks a library ({error}). Install coach with its `{extra}` extra, or: "
            f"pip install {_PACKAGES[extra]}."
        ) from None
