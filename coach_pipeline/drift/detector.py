"""A model with its profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from coach_pipeline.drift.comparison import Drift, compare, doubt
from coach_pipeline.drift.measures import scoring_key
from coach_pipeline.runtime.image_model import ImageModel
from coach_pipeline.verdicts.frames import Floats
from coach_pipeline.verdicts.profile import Measured, Profile


@dataclass(frozen=True)
class DriftDetector:
    model: ImageModel
    profile: Profile

    def compare(self, measured: Sequence[Measured]) -> Drift:
        return compare(self.profile, measured, self._scoring, self.model._threshold)

    def doubt(self, measured: Sequence[Measured]) -> Floats:
        return doubt(np.array([one.score for one in measured], np.float32), self.model._threshold)

    @cached_property
    def _scoring(self) -> str:
        return scoring_key(self.model)
