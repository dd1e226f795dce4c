"""What every task of images shares: parts, an operating point, and a profile of its frames."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from coach_pipeline.contract.labels import Sample, Split
from coach_pipeline.tasks.base import Assessment, Evidence, Task
from coach_pipeline.tasks.labelled_parts import LabelledParts, Verdicts
from coach_pipeline.tasks.thresholds import Calibration
from coach_pipeline.tasks.verdicts import add_calibration, add_verdicts
from coach_runtime.models import drift
from coach_runtime.models.backend import Backend
from coach_runtime.models.image_model import ImageModel
from coach_runtime.verdicts import frame_checks
from coach_runtime.verdicts.frame_checks import FrameLimits
from coach_runtime.verdicts.frames import Frame
from coach_runtime.verdicts.operating_point import OperatingPoint
from coach_runtime.verdicts.profile import Measured, Profile

# By loaded graph and split, as several stages ask for the same.
_FRAMES = WeakKeyDictionary[Backend, dict[str, list[Frame]]]()


class ImageTask(Task):
    unit = "images"

    @abstractmethod
    def parts(self, model: Any, split: Any, predictions: Any) -> LabelledParts:
        """Return the split's parts as the line would see them, in its order."""

    @abstractmethod
    def calibrate(self, evidence: Evidence) -> Calibration:
        """Choose the thresholds from a run's validation split."""

    @abstractmethod
    def shows_no_defect(self, split: Any, sample: Sample) -> bool: ...

    def point_for(self, model: Any, split: Any) -> OperatingPoint:
        """Return the operating point that the split's parts are judged at."""
        point: OperatingPoint = model.operating_point
        return point

    def split_key(self, split: Split) -> str:
        return split.fingerprint()

    def split_size(self, split: Split) -> int:
        return len(split.samples)

    def describe_data(self, splits: Mapping[str, Any]) -> dict[str, Any]:
        return {"bit_depth": splits["train"].bit_depth}

    def describe_frames(
        self, model: ImageModel, splits: Mapping[str, Split], predictions: Any
    ) -> tuple[Profile, dict[str, Any]]:
        """Return the profile of train and valid, and the manifest's limits for a usable frame."""
        train, valid = splits["train"], splits["valid"]
        chosen = drift.spread(train.samples, drift.MAX_TRAIN)
        frames = drift.frames_of(model, map(model.reader.opener, chosen))
        held_out = self._held_out(model, valid, predictions)
        profile = Profile.of(
            [Measured(frame) for frame in frames],
            [Measured(one.frame) for one in held_out.predictions if one.frame],
            drift.scoring_key(model),
        )
        is_good = [self.shows_no_defect(valid, one) for one in (*chosen, *held_out.samples)]
        sizes = np.array([(one.width, one.height) for one in (*train.samples, *valid.samples)])
        ranges = frame_checks.ranges_of(profile, np.array(is_good))
        ranges |= frame_checks.size_ranges(*sizes.T)
        return profile, FrameLimits.of(frames).as_fields() | {frame_checks.FIELD: ranges}

    def with_scores(
        self, profile: Profile, model: ImageModel, valid: Split, predictions: Any
    ) -> Profile:
        """Return the profile with valid's scores at the model's thresholds, for drift."""
        scores = profile.table["score"].copy()
        held_out = self._held_out(model, valid, predictions)
        scores[profile.trained :] = held_out.scores(model.operating_point)
        table = profile.table | {"score": scores}
        return replace(profile, table=table, scoring=drift.scoring_key(model))

    def add_verdicts(
        self,
        assessment: Assessment,
        evidence: Evidence,
        calibration: Calibration | None,
        knows_good_parts: bool,
    ) -> None:
        """Add the verdicts that the line would give on the evidence's parts."""
        own, on_test = self.verdicts(evidence, calibration)
        if calibration:
            add_calibration(assessment, calibration)
        add_verdicts(assessment, own, on_test, evidence.options, knows_good_parts, calibration)

    def verdicts(
        self, evidence: Evidence, calibration: Calibration | None
    ) -> tuple[Verdicts, Verdicts | None]:
        """Return those on the evidence's own split, and on test."""
        model, point = evidence.model, self.point_for(evidence.model, evidence.split)
        parts = self.parts(model, evidence.split, evidence.predictions)
        own = parts.without(calibration.look_faulty if calibration else ()).verdicts(point)
        return own, evidence.test and self.parts(model, *evidence.test).verdicts(point)

    def _held_out(self, model: ImageModel, valid: Split, predictions: Any) -> LabelledParts:
        parts = self.parts(model, valid, predictions)
        rows = drift.spread(range(len(parts.samples)), drift.MAX_HELD_OUT)
        return parts.select(rows)


def frames_of(model: ImageModel, split: Split) -> Sequence[Frame]:
    """Measure the split's images, for a task whose stored predictions hold no frames."""
    known, key = _FRAMES.setdefault(model.backend(), {}), split.fingerprint()
    if key not in known:
        known[key] = drift.frames_of(model, map(model.reader.opener, split.samples))
    return known[key]
