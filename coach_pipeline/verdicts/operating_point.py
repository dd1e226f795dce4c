"""`decide`: the one function that turns a prediction into a verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.verdicts.frame_checks import FrameChecks
from coach_pipeline.verdicts.frame_limits import FrameLimits
from coach_pipeline.verdicts.frames import Frame
from coach_pipeline.verdicts.inspections import (
    AnomalyResult,
    Classification,
    DetectionResult,
    FailedInspection,
    Inspection,
    relative_scores,
)
from coach_pipeline.verdicts.predictions import (
    AnomalyPrediction,
    ClassPrediction,
    DetectorPrediction,
    Prediction,
)
from coach_pipeline.verdicts.profile import Profile
from coach_pipeline.verdicts.rules import Rules
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.patch_grid import NOK


@dataclass(frozen=True)
class OperatingPoint:
    """All that turns predictions into verdicts. It is stored with the model."""

    thresholds: Mapping[str, float]  # A detector's by class, and any other model's as `nok`.
    rules: Rules = field(default_factory=Rules)
    frame_limits: FrameLimits = field(default_factory=FrameLimits)
    frame_checks: FrameChecks = field(default_factory=FrameChecks)

    @classmethod
    def parse(cls, fields: dict[str, Any], profile: Profile | None, nok_from: float) -> Self:
        """Read a manifest's fields. A part with a score of `nok_from` or more is rejected."""
        return cls(
            dict(fields["thresholds"]),
            Rules.parse(fields),
            FrameLimits.parse(fields),
            FrameChecks.parse(fields, profile, nok_from),
        )

    def unjudgeable(self, frame: Frame) -> str | None:
        """Return why the frame shows nothing to judge, if so."""
        # Against a white background, a part with a piece missing leaves more of the frame white.
        limits = replace(self.frame_limits, unsaturated=self.frame_limits.unsaturated / 2)
        return limits.fault(frame) or self.rules.fault(frame.size_wh)

    def unusable(self, frame: Frame) -> str | None:
        """Return why no part may pass on the frame, if so."""
        return (
            self.frame_limits.fault(frame)
            or self.rules.fault(frame.size_wh)
            or self.frame_checks.fault(frame)
        )


def decide(prediction: Prediction, point: OperatingPoint) -> Inspection:
    """Return the verdict. `ok` takes a usable frame too, but a `nok` stands on any that shows."""
    frame = prediction.frame
    if frame is None:
        return judge(prediction, point)
    if fault := point.unjudgeable(frame):
        return FailedInspection(fault, _frame=frame)
    result = judge(prediction, point)
    if result.verdict == "ok" and (fault := point.unusable(frame)):
        return FailedInspection(fault, _frame=frame)
    return replace(result, _frame=frame)


def judge(prediction: Prediction, point: OperatingPoint) -> Inspection:
    """Apply the thresholds and rules alone. The result is `ok` or `nok`, and has a score."""
    match prediction:
        case DetectorPrediction(candidates):
            return _judge_detections(candidates, point)
        case AnomalyPrediction(score, patch_map, size_wh):
            return AnomalyResult(score, point.thresholds[NOK], size_wh, patch_map, point.rules)
        case ClassPrediction(score, patch_map, size_wh, probabilities, good):
            threshold = point.thresholds[NOK]
            return Classification(score, threshold, size_wh, patch_map, probabilities, good)
    raise TypeError(f"{type(prediction).__name__} gives no verdict.")


def score_of(prediction: Prediction, point: OperatingPoint) -> float:
    score = judge(prediction, point).score
    assert score is not None
    return score


def _judge_detections(candidates: Detections, point: OperatingPoint) -> DetectionResult:
    def limits(some: Detections) -> NDArray[np.float32]:
        return np.array([point.thresholds[name] for name in some.labels.tolist()], np.float32)

    rules = point.rules
    found = candidates[candidates.scores >= limits(candidates)]
    kept = rules.kept(candidates)
    if miscount := rules.miscount(kept[kept.scores >= limits(kept)]):
        name, count = miscount
        reason = f"It has {count} of {name}, and needs {rules.count[name]}."
        return DetectionResult(1, found, name, reason)
    defects = rules.defects(kept)
    scores = relative_scores(defects.scores, limits(defects))
    score = float(scores.max(initial=0))
    if score < DetectionResult.threshold:
        reason = "No defect that counts was found." if found else "No defect was found."
        return DetectionResult(score, found, None, reason)
    surest = defects[int(scores.argmax())]
    reason = f"Found {surest.label}, with confidence {surest.score:.2f}."
    return DetectionResult(score, found, surest.label, reason)
