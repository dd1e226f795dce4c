"""Drift over the latest parts that one version has judged."""

import math
import threading
from collections import deque

from coach_runtime.errors import CoachError
from coach_runtime.models.drift import DriftDetector, find_profile
from coach_runtime.models.folder import log
from coach_runtime.models.image_model import ImageModel
from coach_runtime.verdicts.drift import Drift
from coach_runtime.verdicts.profile import Measured
from coach_runtime.verdicts.results import Verdict

PARTS = 50


class DriftWindow:
    def __init__(self, model: ImageModel) -> None:
        self._latest, self._lock, self._count = deque[Measured](maxlen=PARTS), threading.Lock(), 0
        self._detector, self._lack = None, ""
        try:
            self._detector = DriftDetector(model, find_profile(model))
        except CoachError as error:  # Verdicts matter more.
            self._lack = f"Drift is not being watched. {error}"
            log.warning(self._lack)

    def add(self, result: Verdict) -> tuple[bool, Drift | None]:
        """Whether it is unlike anything seen. And after each full window, that window's drift."""
        if not (self._detector and result.frame):
            return False, None
        measures = Measured(result.frame, math.nan if result.score is None else result.score)
        with self._lock:
            self._latest.append(measures)
            self._count += 1
            full = list(self._latest) if self._count % PARTS == 0 else None
        is_novel = bool(self._detector.profile.novelty([measures])[0] > 1)
        return is_novel, self._detector.compare(full) if full else None

    def now(self) -> Drift:
        with self._lock:
            latest = list(self._latest)
        return self._detector.compare(latest) if self._detector else Drift(0, too_few=self._lack)
