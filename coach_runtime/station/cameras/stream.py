"""RTSP and USB cameras, through PyAV. They stream all the time, and take no trigger."""

import math
import sys
import threading
import time
from typing import Any

import av

from coach_runtime.images.encoding import picture_of
from coach_runtime.station.cameras.base import Camera, CameraError
from coach_runtime.station.parts import IncomingImage
from coach_runtime.station.station_file import CameraSettings

_LATENCY_MS = {"rtsp": 200, "usb": 100}
_OPEN_SECONDS, _READ_SECONDS = 10.0, 2.0
_CLOCK_DRIFT = 5e-4  # The most that a camera's clock is taken to lose against this one.
_SETTLING_SECONDS = 0.5
_BURST_SECONDS = 0.05  # A frame that is so much earlier than all before shows that they were old.
_MAX_LAG_SECONDS, _LAGGING_SECONDS = 0.2, 3.0
_RTSP = {"rtsp_transport": "tcp", "allowed_media_types": "video", "fpsprobesize": "0"}


class FrameClock:
    """Tells when a frame would have arrived, had no buffer held it up.

    The stream's timestamps run evenly. So the frame that came soonest for its timestamp was held up
    least, and gives the offset between the two clocks.
    """

    def __init__(self) -> None:
        self._offset = math.inf
        self._last_arrival = 0.0
        self._settling_until = math.inf
        self._lagging_since = math.inf
        self.is_settled = False

    def add(self, timestamp: float, arrival: float) -> float:
        """Return that time, or raise CameraError if the stream has fallen behind for good."""
        offset = arrival - timestamp
        if offset < self._offset - _BURST_SECONDS:
            self._settling_until = arrival + _SETTLING_SECONDS
        self.is_settled = self.is_settled or arrival >= self._settling_until
        self._offset = min(offset, self._offset + _CLOCK_DRIFT * (arrival - self._last_arrival))
        self._last_arrival = arrival
        is_lagging = offset - self._offset > _MAX_LAG_SECONDS
        self._lagging_since = min(self._lagging_since, arrival) if is_lagging else math.inf
        if arrival - self._lagging_since > _LAGGING_SECONDS:
            raise CameraError("its frames fall behind. Lower its resolution or its frame rate")
        return timestamp + self._offset


class StreamCamera(Camera):
    def __init__(self, name: str, settings: CameraSettings) -> None:
        super().__init__(name)
        self._settings = settings
        given = settings.latency_ms
        self._latency = (_LATENCY_MS[settings.kind] if given is None else given) / 1000
        self._arrived = threading.Condition()
        self._latest: Any = None
        self._taken_at = -math.inf  # The earliest that the latest frame can have been exposed.
        # For each wait, the first frame that is fresh for it. A later one shows the part moved on.
        self._wanted_from: float | None = None
        self._fresh: Any = None

    def _stay_connected(self, stop: threading.Event) -> None:
        clock = FrameClock()
        try:
            with self._open() as container:
                if not container.streams.video:
                    raise CameraError("it sends no video")
                stream = container.streams.video[0]
                stream.thread_type = "SLICE"  # Threads by frame would each hold one back.
                is_whole = True
                for frame in container.decode(stream):
                    if stop.is_set():
                        return
                    # What follows a damaged frame is built on it, up to the next key frame.
                    is_whole = not frame.is_corrupt and (is_whole or frame.key_frame)
                    if frame.time is not None:
                        due = clock.add(frame.time, time.perf_counter())
                        if clock.is_settled and is_whole:
                            self._offer(frame, due - self._latency)
        except av.FFmpegError as error:  # Its own text has the address.
            cause = "it does not answer" if isinstance(error, av.ExitError) else error.strerror
            raise CameraError(cause) from None
        raise CameraError("its stream has ended")

    def _open(self) -> Any:
        address = self._settings.address
        if self._settings.kind == "rtsp":
            format_, defaults = "rtsp", _RTSP
        elif sys.platform == "win32":
            format_, defaults, address = "dshow", {}, f"video={address}"
        else:
            format_, defaults = "v4l2", {}
            address = f"/dev/video{address}" if address.isdecimal() else address
        options = defaults | self._settings.features
        timeouts = _OPEN_SECONDS, _READ_SECONDS
        return av.open(address, "r", format_, container_options=options, timeout=timeouts)

    def _offer(self, frame: Any, taken_at: float) -> None:
        self._set_connected()
        with self._arrived:
            self._latest, self._taken_at = frame, taken_at
            if self._wanted_from is not None and self._is_fresh(taken_at, self._wanted_from):
                self._wanted_from, self._fresh = None, frame
                self._arrived.notify_all()

    def _is_fresh(self, taken_at: float, triggered: float) -> bool:
        return taken_at >= triggered

    def _on_loss(self) -> None:
        with self._arrived:
            self._arrived.notify_all()

    def _take(self, incoming: IncomingImage, triggered: float, end: float) -> bool:
        with self._arrived:
            is_here = self._is_fresh(self._taken_at, triggered)
            self._wanted_from, self._fresh = (None, self._latest) if is_here else (triggered, None)
            self._arrived.wait_for(lambda: self._fresh or self.fault, end - time.perf_counter())
            frame, self._wanted_from, self._fresh = self._fresh, None, None
        incoming.pixels = picture_of(frame) if frame else None
        return bool(frame)
