"""What every camera does: stay connected, and say why it has no frame."""

import threading
from abc import ABC, abstractmethod

from coach_runtime.errors import CoachError
from coach_runtime.models.folder import log
from coach_runtime.station.parts import IncomingImage, JudgedPart

_RETRY_SECONDS = 0.5


class CameraError(CoachError):
    """Its message never holds the camera's address, which may have a password in it."""


class Camera(ABC):
    def __init__(self, name: str) -> None:
        self.name = name
        self.fault: str | None = f"The camera {name} is not connected yet."

    def run(self, stop: threading.Event) -> None:
        """Keep it connected, until `stop`."""
        while not stop.is_set():
            try:
                self._stay_connected(stop)
            except Exception as error:  # Whatever its driver does, it is tried again.
                cause = str(error) if isinstance(error, CameraError) else type(error).__name__
                fault = f"The camera {self.name} is lost: {cause}. Check its cable and its address."
                if fault != self.fault:
                    log.error(fault)
                self.fault = fault
                self._on_loss()
                stop.wait(_RETRY_SECONDS)

    def take(self, part: JudgedPart, end: float) -> IncomingImage:
        """Return a frame from after the part's trigger, or raise CameraError by the time `end`."""
        if fault := self.fault:
            raise CameraError(fault)
        incoming = IncomingImage(part.part_id, identity=object())
        if not self._take(incoming, part.arrived, end):
            cause = f"The camera {self.name} gave no fresh frame within the deadline."
            raise CameraError(self.fault or f"{cause} It may be frozen, or too slow.")
        return incoming

    def _set_connected(self) -> None:
        if self.fault:
            log.info("The camera %s is connected.", self.name)
        self.fault = None

    def _on_loss(self) -> None:  # noqa: B027 (most have nobody to wake)
        """End any wait for a frame."""

    @abstractmethod
    def _stay_connected(self, stop: threading.Event) -> None:
        """Connect, and return at `stop`. Raise CameraError once the connection is lost."""

    @abstractmethod
    def _take(self, incoming: IncomingImage, triggered: float, end: float) -> bool:
        """Put a frame into `incoming`. Return False if none comes. Times are `perf_counter`'s."""
