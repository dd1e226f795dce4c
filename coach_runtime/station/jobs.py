"""A station's jobs, each with a model for every view, and which of them are loaded."""

import threading
import time
from collections import OrderedDict
from collections.abc import Mapping

from coach_runtime.models.folder import log
from coach_runtime.station.live_model import LiveModel, LoadedModel, Place

NO_JOB = 0  # That of a server of one model, and what a PLC reads while none is loaded.

_MAX_MODELS = 8
_POLL_SECONDS = 0.2
_RETRY_SECONDS = 10


class Jobs:
    """Any thread may call it. Only `maintain` loads, once it has started."""

    def __init__(
        self, jobs: Mapping[int, Mapping[str, Place]], device: str, precision: str
    ) -> None:
        """Load the first job, and as many of the others as are kept in memory."""
        self.places = jobs
        self.wanted = next(iter(jobs))
        self._device = device
        self._precision = precision
        self._lock = threading.Lock()
        self._models = OrderedDict[Place, LiveModel]()  # The longest unused first.
        self._requested: set[int] = set()
        self._failures: dict[int, tuple[float, str]] = {}  # With when to try again.
        self._has_request = threading.Event()
        for number, places in jobs.items():
            if number == self.wanted or len({*self._models, *places.values()}) <= _MAX_MODELS:
                self._load(number)

    @property
    def models(self) -> list[LiveModel]:
        """Return all that are loaded, those of the wanted job first."""
        own = self.places.get(self.wanted, {}).values()
        with self._lock:
            return [
                self._models[p] for p in dict.fromkeys((*own, *self._models)) if p in self._models
            ]

    def want(self, number: int) -> None:
        self.wanted = number
        self.find(number)

    def find(self, number: int) -> dict[str, LoadedModel] | None:
        """Return the versions that are live now, by view. If it is not loaded, ask for that."""
        places = self.places.get(number, {})
        with self._lock:
            if places and all(place in self._models for place in places.values()):
                for place in places.values():
                    self._models.move_to_end(place)
                return {view: self._models[place].loaded for view, place in places.items()}
            if places and number not in self._requested:
                self._requested.add(number)
                self._has_request.set()
        return None

    def fault(self, number: int) -> str | None:
        """Return why a job cannot be loaded, if so."""
        if number not in self.places:
            return (
                f"There is no job {number}. Choose from: {', '.join(map(str, self.places)):.200}."
            )
        return self._failures.get(number, (0, None))[1]

    def why_not_loaded(self, number: int) -> str:
        return self.fault(number) or f"Job {number} is still loading. Wait until it is ready."

    def maintain(self, stop: threading.Event) -> None:
        """Load the jobs that are asked for, and each new version of a model, until `stop`."""
        while not stop.is_set():
            self._has_request.wait(_POLL_SECONDS)
            self._has_request.clear()
            for number in sorted(self._requested, key=lambda number: number != self.wanted):
                if time.monotonic() >= self._failures.get(number, (0, ""))[0]:
                    self._try_to_load(number)
            for model in self.models:
                model.refresh()

    def _try_to_load(self, number: int) -> None:
        try:
            self._load(number)
        except Exception as error:  # Whatever is wrong with it, the other jobs go on.
            message = f"Job {number} does not load. {error}"
            self._failures[number] = time.monotonic() + _RETRY_SECONDS, message
            log.error(message)
        else:
            self._failures.pop(number, None)
        with self._lock:
            self._requested.discard(number)

    def _load(self, number: int) -> None:
        for place in self.places[number].values():
            if place not in self._models:
                model = LiveModel(place, self._device, self._precision)
                with self._lock:
                    self._models[place] = model
        with self._lock:
            needed = {*self.places[number].values(), *self.places.get(self.wanted, {}).values()}
            spare = [place for place in self._models if place not in needed]
            for place in spare[: max(len(self._models) - _MAX_MODELS, 0)]:
                del self._models[place]
