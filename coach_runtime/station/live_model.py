"""The model that is being served, which follows `current`, and the drift of its latest parts."""

import math
import threading
import time
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from coach_runtime import files
from coach_runtime.errors import CoachError, ModelError
from coach_runtime.models import golden
from coach_runtime.models.drift import DriftDetector, find_profile
from coach_runtime.models.folder import log
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.loading import load_model
from coach_runtime.verdicts.drift import PARTS, Drift
from coach_runtime.verdicts.operating_point import UNKNOWN_THRESHOLD
from coach_runtime.verdicts.profile import Measured
from coach_runtime.verdicts.results import Verdict

_RETRY_SECONDS = 30


class Place(NamedTuple):
    """Where a model is, and what goes with it."""

    name: str
    path: Path
    golden: Path | None = None  # Samples that each version must judge rightly before it serves.
    shadow: Path | None = None  # A candidate that judges the same images.


class LiveModel:
    def __init__(self, place: Place, device: str, precision: str) -> None:
        self.name = place.name
        self._manifest = place.path / files.MANIFEST
        self._load = partial(LoadedModel, place, device, precision)
        self._seen = self._stamp()
        self._retry_at = math.inf
        self.loaded = self._load()
        self.error: str | None = None  # Why it is not serving what `current` names.

    def refresh(self) -> None:
        """Load a new version if there is one, and switch to it."""
        stamp = self._stamp()
        if stamp != self._seen or time.monotonic() > self._retry_at:
            self._seen = stamp
            self._switch()
            self._retry_at = time.monotonic() + _RETRY_SECONDS if self.error else math.inf

    def _switch(self) -> None:
        try:
            self.loaded = self._load()
        except Exception as error:  # Whatever is wrong with a new version, the old one goes on.
            self.error = f"The model that was serving stays, as the new one does not load. {error}"
            log.error(self.error)
        else:
            self.error = None
            log.info("Now serving %s.", self.loaded.facts["folder"])

    def _stamp(self) -> tuple[int, ...]:
        try:
            status = self._manifest.stat()
        except OSError:
            return ()
        return status.st_dev, status.st_ino, status.st_mtime_ns


class LoadedModel:
    """One version, warmed up and tried on its golden samples. A part uses one from start to end."""

    def __init__(self, place: Place, device: str, precision: str) -> None:
        model = load_model(place.path, device, precision=precision)
        if not isinstance(model, ImageModel):
            raise ModelError(f"{place.path} gives no verdicts on images, so it cannot be served.")
        model.warm_up()
        _require_golden_samples(model, place.golden)
        self.model = model
        folder = model.folder
        # What the page shows, and what the log keeps for `coach trace`.
        self.facts: dict[str, Any] = {
            "name": place.name,
            "version": model.version,
            "sha256": model.sha256,
            "recipe": folder.manifest.recipe,
            "run": folder.run,
            "folder": str(folder.path),
            "provider": model.provider,
            "precision": model.precision,
            "bit_depth": model.reader.bit_depth,
            "thresholds": folder.manifest.fields["thresholds"],
            UNKNOWN_THRESHOLD: model.operating_point.unknown_threshold,
            "rules": folder.manifest.fields.get("rules", {}),
            "lineage": folder.manifest.lineage,
        }
        version = f", version {model.version}" if model.version else ""
        self.title = f"{place.name}{version}, hash {model.sha256[:12]}"
        self._lock = threading.Lock()
        self._window = deque[Measured](maxlen=PARTS)
        self._count = 0
        self._detector = None
        try:
            self._detector = DriftDetector(model, find_profile(model))
        except CoachError as error:  # Verdicts matter more.
            self._why_unwatched = f"Drift is not being watched. {error}"
            log.warning(self._why_unwatched)

    def add_to_window(self, result: Verdict) -> tuple[bool, Drift | None]:
        """Return whether it is unlike anything seen, and the drift of the window if it ends one."""
        if not (self._detector and result.frame):
            return False, None
        measures = Measured(result.frame, math.nan if result.score is None else result.score)
        with self._lock:
            self._window.append(measures)
            self._count += 1
            full = list(self._window) if self._count % PARTS == 0 else None
        is_novel = bool(self._detector.profile.novelty([measures])[0] > 1)
        return is_novel, self._detector.compare(full) if full else None

    def drift(self) -> Drift:
        if not self._detector:
            return Drift(0, too_few=self._why_unwatched)
        with self._lock:
            latest = list(self._window)
        return self._detector.compare(latest)


def _require_golden_samples(model: ImageModel, folder: Path | None) -> None:
    samples = golden.carried_samples(model.folder) + (golden.read_samples(folder) if folder else [])
    if wrong := golden.misjudged(model, samples):
        raise ModelError(
            f"{model.folder.path} may not serve. {golden.describe(wrong)} Roll it back, try "
            "--precision fp32, or replace a sample that is wrong."
        )
