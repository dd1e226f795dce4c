"""GigE Vision and USB3 Vision cameras, through Aravis. Each trigger exposes one frame."""

import re
import threading
import time
from contextlib import suppress
from typing import Any

import av
import gi
import numpy as np
from PIL import Image

from coach_runtime.images.decoding import DeepPixels
from coach_runtime.images.encoding import Picture, picture_of
from coach_runtime.station.cameras.base import Camera, CameraError
from coach_runtime.station.parts import IncomingImage
from coach_runtime.station.station_file import CameraSettings

gi.require_version("Aravis", "0.8")
from gi.repository import Aravis, GLib  # noqa: E402

_SOFTWARE = "Software"
_BUFFERS = 4
_CHECK_SECONDS = 0.2
_LEAD_MS = 50  # How long before the PLC's message a frame from its wire may arrive.
_MONO = re.compile(r"Mono(8|10|12|14|16)")
_COLOUR = {
    **{
        f"{order}8{packed}": f"{order.lower()}24"
        for order in ("RGB", "BGR")
        for packed in ("", "Packed")
    },
    **{"BayerRG8": "bayer_rggb8", "BayerBG8": "bayer_bggr8"},
    **{"BayerGR8": "bayer_grbg8", "BayerGB8": "bayer_gbrg8"},
}


class GenICamCamera(Camera):
    def __init__(self, name: str, settings: CameraSettings) -> None:
        super().__init__(name)
        self._settings = settings
        self._is_wired = settings.trigger.lower() != _SOFTWARE.lower()
        self._lead = (_LEAD_MS if settings.latency_ms is None else settings.latency_ms) / 1000
        self._in_use = threading.Lock()
        self._camera: Any = None
        self._stream: Any = None
        self._pixel_format = ""
        self._has_missed = False

    def _stay_connected(self, stop: threading.Event) -> None:
        try:
            self._open()
            self._set_connected()
            while not stop.wait(_CHECK_SECONDS):
                if self._has_missed:  # That frame may still come, and pass for the next part's.
                    raise CameraError("it gave no frame for a trigger")
                self._camera.get_integer("Width")  # It fails if the camera is gone.
                if self._is_wired and self._in_use.acquire(blocking=False):
                    self._drop_if_full()
                    self._in_use.release()
        except GLib.Error as error:
            raise CameraError(error.message) from None
        finally:
            with self._in_use, suppress(GLib.Error):
                camera, self._camera, self._stream = self._camera, None, None
                if camera:
                    camera.stop_acquisition()

    def _open(self) -> None:
        camera = Aravis.Camera.new(self._device_id())
        camera.stop_acquisition()  # A station that was killed leaves it running.
        if camera.is_gv_device():
            camera.gv_set_stream_options(Aravis.GvStreamOption.PACKET_SOCKET_DISABLED)
        for name, value in self._settings.features.items():
            camera.get_device().set_features_from_string(f'{name}="{value}"')
        camera.set_acquisition_mode(Aravis.AcquisitionMode.CONTINUOUS)
        camera.set_trigger(self._settings.trigger if self._is_wired else _SOFTWARE)
        self._pixel_format = camera.get_pixel_format_as_string()
        if not (_MONO.fullmatch(self._pixel_format) or self._pixel_format in _COLOUR):
            raise CameraError(
                f"coach does not read its {self._pixel_format}. Under `features`, set PixelFormat "
                "to Mono8, Mono12, RGB8 or an 8-bit Bayer format"
            )
        stream = camera.create_stream(None, None)
        if camera.is_gv_device():  # Or a frame overflows it whenever the cores are busy.
            stream.set_property("socket-buffer", Aravis.GvStreamSocketBuffer.AUTO)
        for _ in range(_BUFFERS):
            stream.push_buffer(Aravis.Buffer.new_allocate(camera.get_payload()))
        camera.start_acquisition()
        with self._in_use:
            self._camera, self._stream, self._has_missed = camera, stream, False

    def _device_id(self) -> str:
        """Return what Aravis knows it by. An IP address needs no search."""
        wanted = self._settings.address
        if re.fullmatch(r"\d+(\.\d+){3}", wanted):
            return wanted
        Aravis.update_device_list()
        serials = [Aravis.get_device_serial_nbr(n) for n in range(Aravis.get_n_devices())]
        if wanted not in serials:
            raise CameraError(
                f"none has the serial {wanted}. Found: {', '.join(serials) or 'none'}"
            )
        return str(Aravis.get_device_id(serials.index(wanted)))

    def _take(self, incoming: IncomingImage, triggered: float, end: float) -> bool:
        with self._in_use:
            if not self._stream or self._has_missed:
                return False
            try:
                buffer = self._wired_frame(triggered, end) if self._is_wired else self._expose(end)
            except GLib.Error as error:
                self._has_missed = True
                raise CameraError(
                    f"The camera {self.name} took no trigger: {error.message}."
                ) from None
            if not buffer:
                return False
            try:
                if buffer.get_status() != Aravis.BufferStatus.SUCCESS:
                    fix = "Check its cable, and GevSCPSPacketSize under `features`."
                    raise CameraError(f"The camera {self.name} lost a part of the frame. {fix}")
                size = buffer.get_image_width(), buffer.get_image_height()
                incoming.pixels = to_picture(buffer.get_data(), size, self._pixel_format)
            finally:
                self._stream.push_buffer(buffer)
            return True

    def _expose(self, end: float) -> Any:
        while old := self._stream.try_pop_buffer():
            self._stream.push_buffer(old)
        self._camera.software_trigger()
        buffer = self._next_buffer(end)
        self._has_missed = not buffer
        return buffer

    def _wired_frame(self, triggered: float, end: float) -> Any:
        """Return the first frame that arrived after the trigger, or only just before it."""
        oldest = time.time() - (time.perf_counter() - triggered) - self._lead
        while buffer := self._next_buffer(end):
            if buffer.get_system_timestamp() / 1e9 >= oldest:
                return buffer
            self._stream.push_buffer(buffer)
        return None

    def _drop_if_full(self) -> None:
        """Make room if the wire has fired for parts that the PLC did not ask about."""
        while self._stream.get_n_buffers()[1] > 1:
            self._stream.push_buffer(self._stream.try_pop_buffer())

    def _next_buffer(self, end: float) -> Any:
        return self._stream.timeout_pop_buffer(max(round(1e6 * (end - time.perf_counter())), 0))


def to_picture(data: bytes, size_wh: tuple[int, int], pixel_format: str) -> Picture:
    """Return the pixels of a frame in one of GenICam's formats."""
    width, height = size_wh
    if mono := _MONO.fullmatch(pixel_format):
        bits = int(mono[1])
        values = np.frombuffer(data, "<u2" if bits > 8 else np.uint8, width * height)
        grey = values.reshape(height, width)
        return DeepPixels(grey, bits, fills_range=True) if bits > 8 else Image.fromarray(grey)
    layout = _COLOUR[pixel_format]
    shape = (height, width) if layout.startswith("bayer") else (height, width, 3)
    pixels = np.frombuffer(data, np.uint8, int(np.prod(shape))).reshape(shape)
    return picture_of(av.VideoFrame.from_ndarray(pixels, layout))
