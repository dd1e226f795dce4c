"""The model that is being served, which follows `current`."""

import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from coach_runtime import files
from coach_runtime.errors import ModelError
from coach_runtime.models.folder import log
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.loading import load_model
from coach_runtime.station.drift_window import DriftWindow

_POLL_SECONDS, _RETRY_SECONDS = 0.2, 30


@dataclass(frozen=True)
class Loaded:
    """One version, ready to run. A request uses one of these from start to end."""

    model: ImageModel
    facts: dict[str, Any]  # What the page shows, and what the log keeps for `coach trace`.
    drift: DriftWindow

    @classmethod
    def open(cls, name: str, path: Path, device: str, precision: str) -> Self:
        model = load_model(path, device, precision=precision)
        if not isinstance(model, ImageModel):
            raise ModelError(f"{path} gives no verdicts on images, so it cannot be served.")
        folder = model.folder
        model.warm_up()
        fields, record = folder.manifest.fields, folder.record()
        facts = {
            "name": name,
            "version": model.version,
            "sha256": model.sha256,
            "recipe": folder.manifest.recipe,
            "run": record.get("run", folder.path.name),
            "folder": str(folder.path),
            "provider": model.provider,
            "precision": model.precision,
            "thresholds": fields["thresholds"],
            "rules": fields.get("rules", {}),
            "lineage": folder.manifest.lineage,
        }
        return cls(model, facts, DriftWindow(model))


class LiveModel:
    def __init__(self, name: str, path: Path, device: str, precision: str) -> None:
        self.name, self._path = name, path
        self._open = partial(Loaded.open, name, path, device, precision)
        self._seen, self._retry_at = self._stamp(), 0.0
        self.loaded = self._open()
        self.error: str | None = None  # Why it is not serving what `current` names.

    def follow(self, stop: threading.Event) -> None:
        while not stop.wait(_POLL_SECONDS):
            stamp = self._stamp()
            if stamp != self._seen or (self.error and time.monotonic() > self._retry_at):
                self._seen = stamp
                self._swap()

    def _swap(self) -> None:
        try:
            self.loaded, self.error = self._open(), None
        except Exception as error:  # Whatever is wrong with a new version, the old one goes on.
            self.error = f"The model that was serving stays, as the new one does not load. {error}"
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            log.error(self.error)
        else:
            log.info("Now serving %s.", self.loaded.facts["folder"])

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = (self._path / files.MANIFEST).stat()
        except OSError:
            return ()
        return status.st_dev, status.st_ino, status.st_mtime_ns
