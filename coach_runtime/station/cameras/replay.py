"""A folder of images in place of a camera, to try a station without one."""

import math
import threading
import time
from bisect import bisect
from pathlib import Path

from coach_runtime.station.cameras.base import Camera, CameraError
from coach_runtime.station.file_events import is_image_name
from coach_runtime.station.parts import IncomingImage

_CHECK_SECONDS = 0.2
_CLOCK_STEP = 2  # Of the coarsest file systems.


class ReplayCamera(Camera):
    """Gives the files in the order of their names, and then starts again."""

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self._folder = folder
        self._names: list[str] = []
        self._listed_at = -math.inf
        self._last = ""

    def _stay_connected(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._list()
            self._set_connected()
            stop.wait(_CHECK_SECONDS)

    def _list(self) -> list[str]:
        """Return the images' names. The folder is read again only if it may have changed."""
        try:
            now = time.time()
            if self._folder.stat().st_mtime > self._listed_at - _CLOCK_STEP:
                names = (path.name for path in self._folder.iterdir())
                self._names, self._listed_at = sorted(filter(is_image_name, names)), now
        except OSError as error:
            self._listed_at = -math.inf
            raise CameraError(f"{self._folder} cannot be read ({error.strerror})") from None
        if not self._names:
            raise CameraError(f"{self._folder} has no images")
        return self._names

    def _take(self, incoming: IncomingImage, triggered: float, end: float) -> bool:
        names = self._list()
        self._last = names[bisect(names, self._last) % len(names)]
        path = self._folder / self._last
        try:
            incoming.content = path.read_bytes()
        except OSError as error:
            raise CameraError(
                f"The camera {self.name} cannot read {path}: {error.strerror}."
            ) from None
        incoming.identity = self._last  # The same file again is no frozen camera.
        return True
