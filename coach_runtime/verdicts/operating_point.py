"""`decide`: the one function that turns a prediction into a verdict."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from coach_runtime.errors import require_number
from coach_runtime.images.cell_maps import without_boxes
from coach_runtime.images.detections import Detections
from coach_runtime.images.locating import Pose
from coach_runtime.verdicts.frame_checks import FrameChecks, FrameLimits
from coach_runtime.verdicts.frames import Floats, Frame
from coach_runtime.verdicts.limits import Violation
from coach_runtime.verdicts.profile import Profile
from coach_runtime.verdicts.results import (
    UNKNOWN,
    AnomalyVerdict,
    ClassVerdict,
    DetectorVerdict,
    Outcome,
    UnknownClassVerdict,
    UnknownDetectorVerdict,
    Verdict,
)
from coach_runtime.verdicts.rules import NOT_LOCATED, Rules

NOK = "nok"  # The name of the main threshold of `anomaly` and `classifier`.
UNKNOWN_THRESHOLD = "unknown_threshold"  # A field of the manifest.
_UNKNOWN_REASON = "It fits no class of defect, but is unlike any good part."
_SEVERITY = {"ok": 0, "error": 1, "nok": 2}
AnomalyVerdictT = TypeVar("AnomalyVerdictT", bound=AnomalyVerdict)


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction:
    """What a model saw in one image, with no threshold applied."""

    embedding: Floats | None = None
    frame: Frame | None = None  # Without one, no frame is checked.
    pose: Pose | None = None  # Where the part lies, for regions that follow it. None: not found.


@dataclass(frozen=True, eq=False)
class DetectorPrediction(Prediction):
    candidates: Detections  # Those under their thresholds show how near a part came to them.
    unknown_map: Floats | None = None  # How unlike the good parts each place is, if that is known.


@dataclass(frozen=True, eq=False)
class AnomalyPrediction(Prediction):
    score: float
    patch_map: Floats
    size_wh: tuple[int, int]


@dataclass(frozen=True, eq=False)
class ClassPrediction(Prediction):
    score: float
    patch_map: Floats
    size_wh: tuple[int, int]
    probabilities: dict[str, float]
    good_classes: list[str]
    unknown: AnomalyPrediction | None = None  # How unlike the good parts it is, if that is known.


@dataclass(frozen=True)
class OperatingPoint:
    """All that turns predictions into verdicts. It is stored with the model."""

    thresholds: Mapping[str, float]  # A detector's by class. Others have `nok`.
    rules: Rules = field(default_factory=Rules)
    frame_limits: FrameLimits = field(default_factory=FrameLimits)
    frame_checks: FrameChecks = field(default_factory=FrameChecks)
    unknown_threshold: float | None = None  # Without one, no part is rejected as unknown.

    @classmethod
    def parse(cls, fields: dict[str, Any], profile: Profile | None, nok_from: float) -> Self:
        """Read a manifest's fields. A part with a score of `nok_from` or more is rejected."""
        unknown_threshold = fields.get(UNKNOWN_THRESHOLD)
        if unknown_threshold is not None:
            require_number(UNKNOWN_THRESHOLD, unknown_threshold, 0.0, 1.0)
        return cls(
            dict(fields["thresholds"]),
            Rules.parse(fields),
            FrameLimits.parse(fields),
            FrameChecks.parse(fields, profile, nok_from),
            unknown_threshold,
        )

    def unjudgeable(self, frame: Frame) -> str | None:
        """Return why the frame shows nothing to judge, if so."""
        # Against a white background, a part with a piece missing leaves more of the frame white.
        limits = replace(self.frame_limits, unsaturated=self.frame_limits.unsaturated / 2)
        missing = self.frame_checks.missing_rows(frame)
        return missing or limits.fault(frame) or self.rules.fault(frame.size_wh)

    def unusable(self, frame: Frame) -> str | None:
        """Return why no part may pass on the frame, if so."""
        return (
            self.frame_limits.fault(frame)
            or self.rules.fault(frame.size_wh)
            or self.frame_checks.fault(frame)
        )


def decide(prediction: Prediction, point: OperatingPoint) -> Verdict:
    """Return the verdict. `ok` takes a usable frame too, but a `nok` stands on any that shows."""
    frame = prediction.frame
    if frame and (fault := point.unjudgeable(frame)):
        return Verdict("error", fault, frame=frame)
    if is_lost(prediction, point):
        return Verdict("error", NOT_LOCATED, frame=frame)
    result = judge(prediction, point)
    if frame is None:
        return result
    fault = point.unusable(frame) if result.verdict == "ok" else None
    return Verdict("error", fault, frame=frame) if fault else replace(result, frame=frame)


def worst(views: Iterable[Verdict]) -> Verdict:
    """Return the verdict that stands for a part with several views: nok, then error, then ok."""
    return max(views, key=lambda one: (_SEVERITY[one.verdict], one.score or 0))


def judge(prediction: Prediction, point: OperatingPoint) -> Verdict:
    """Apply the thresholds and rules alone. The result is `ok` or `nok`, and has a score."""
    match prediction:
        case DetectorPrediction():
            return _judge_detections(prediction, point)
        case AnomalyPrediction():
            return _judge_anomaly(prediction, point)
        case ClassPrediction():
            return _judge_classes(prediction, point)
    raise TypeError(f"{type(prediction).__name__} gives no verdict.")


def score_of(prediction: Prediction, point: OperatingPoint) -> float:
    """Return the verdict's score, without the work of finding an anomaly's regions."""
    if isinstance(prediction, AnomalyPrediction):
        return prediction.score
    score = judge(prediction, point).score
    assert score is not None
    return score


def is_lost(prediction: Prediction, point: OperatingPoint) -> bool:
    """Tell whether the regions follow the part, and it was not located."""
    return bool(point.rules.reference and prediction.pose is None)


def is_unknown(prediction: Prediction, point: OperatingPoint) -> bool:
    """Tell whether a part is too unlike the good ones to pass, whatever else is found on it."""
    match prediction:
        case ClassPrediction():
            return _unknown_class(prediction, point) is not None
        case DetectorPrediction():
            return _unknown_object(prediction, point) is not None
    return False


def relative_scores(scores: ArrayLike, thresholds: ArrayLike) -> NDArray[np.float64]:
    """Divide each score's odds by its threshold's, so that reaching it gives 0.5 or more."""
    score = np.asarray(scores, np.float64)
    threshold = np.asarray(thresholds, np.float64)
    above = score * (1 - threshold)
    total = above + threshold * (1 - score)
    return np.divide(above, total, np.full_like(above, 0.5), where=total > 0)


def _compare(score: float, threshold: float) -> tuple[Outcome, str]:
    is_ok = score < threshold  # So NaN is nok.
    relation = "is under" if is_ok else "reaches"
    reason = f"Its score, {score:.3f}, {relation} the threshold, {threshold:.3f}."
    return "ok" if is_ok else "nok", reason


def _judge_anomaly(prediction: AnomalyPrediction, point: OperatingPoint) -> AnomalyVerdict:
    result = AnomalyVerdict(
        *_compare(prediction.score, point.thresholds[NOK]),
        prediction.score,
        threshold=point.thresholds[NOK],
        image_size_wh=prediction.size_wh,
        patch_map=prediction.patch_map,
    )
    if point.rules == Rules() or not result.regions:
        return result
    violations = point.rules.violations(result.regions, prediction.pose)
    return _with_violations(result, violations)


def _with_violations(result: AnomalyVerdictT, violations: Sequence[Violation]) -> AnomalyVerdictT:
    """Return a verdict from a heat map, once the rules have judged its regions."""
    if not violations:
        reason = f"{result.reason} By the rules, none of its regions counts."
        return replace(result, verdict="ok", reason=reason, violations={})
    surest = max(violations, key=lambda one: one.score)
    reason = f"{result.reason} {surest.reason}".strip()
    return replace(result, reason=reason, violations=_by_row(violations))


def _by_row(violations: Sequence[Violation]) -> dict[int, str]:
    return {row: one.reason or "None is allowed." for one in violations[::-1] for row in one.rows}


def _judge_classes(prediction: ClassPrediction, point: OperatingPoint) -> ClassVerdict:
    """Label the part with the likeliest class that agrees with its verdict."""
    verdict, reason = _compare(prediction.score, point.thresholds[NOK])
    if verdict == "ok" and (unknown := _unknown_class(prediction, point)):
        return unknown

    def rank(name: str) -> tuple[bool, float]:
        agrees = (name in prediction.good_classes) == (verdict == "ok")
        return agrees, prediction.probabilities[name]

    return ClassVerdict(
        verdict,
        reason,
        prediction.score,
        max(prediction.probabilities, key=rank),
        threshold=point.thresholds[NOK],
        image_size_wh=prediction.size_wh,
        patch_map=prediction.patch_map,
        probabilities=prediction.probabilities,
    )


def _judge_detections(prediction: DetectorPrediction, point: OperatingPoint) -> DetectorVerdict:
    rules = point.rules
    found = over_thresholds(prediction.candidates, point)
    pose = prediction.pose
    violations = rules.violations(found, pose)
    own: dict[str, Any] = {"detections": found}
    if rules != Rules():
        own["violations"] = _by_row(violations)
    if miscount := rules.miscount(found, pose):
        name, count = miscount
        reason = f"It has {count} of {name}, and needs {rules.count[name]}."
        return DetectorVerdict("nok", reason, 1, name, **own)
    # With no violation, the candidates under their thresholds tell how near the part came to one.
    nearest = violations
    if not violations and len(prediction.candidates) > len(found):
        nearest = rules.violations(prediction.candidates, pose)
    thresholds = np.array([point.thresholds[one.label] for one in nearest], np.float32)
    scores = relative_scores([one.score for one in nearest], thresholds)
    score = float(scores.max(initial=0))
    if violations:
        surest = violations[int(scores.argmax())]
        reason = surest.reason or f"Found {surest.label}, with confidence {surest.score:.2f}."
        return DetectorVerdict("nok", reason, score, surest.label, **own)
    reason = "No defect that counts was found." if found else "No defect was found."
    return _unknown_object(prediction, point) or DetectorVerdict("ok", reason, score, **own)


def _thresholds_of(found: Detections, point: OperatingPoint) -> NDArray[np.float32]:
    return np.array([point.thresholds[name] for name in found.labels.tolist()], np.float32)


def over_thresholds(candidates: Detections, point: OperatingPoint) -> Detections:
    """Return the detections that reach their class's threshold."""
    return candidates[candidates.scores >= _thresholds_of(candidates, point)]


def _unknown_class(
    prediction: ClassPrediction, point: OperatingPoint
) -> UnknownClassVerdict | None:
    """Return a classifier's verdict on a part that is unlike any good one."""
    unknown = prediction.unknown
    limit = point.unknown_threshold
    if unknown is None or limit is None or unknown.score < limit:
        return None
    fields = _as_unknown(unknown, limit, point.thresholds[NOK])
    return UnknownClassVerdict(**fields, probabilities=prediction.probabilities)


def _unknown_object(
    prediction: DetectorPrediction, point: OperatingPoint
) -> UnknownDetectorVerdict | None:
    """Return a detector's verdict on a part with something odd that no detection accounts for."""
    patch_map = prediction.unknown_map
    limit = point.unknown_threshold
    if patch_map is None or limit is None or patch_map.max() < limit:
        return None
    rules = point.rules
    found = over_thresholds(prediction.candidates, point)
    size_wh = found.image_size_wh
    patch_map = without_boxes(patch_map, found.boxes, size_wh)
    unknown = AnomalyPrediction(float(patch_map.max()), patch_map, size_wh)
    if unknown.score < limit:
        return None
    fields = _as_unknown(unknown, limit, DetectorVerdict.threshold)
    result = UnknownDetectorVerdict(**fields, detections=found)
    if rules == Rules():
        return result
    violations = rules.violations(result.regions, prediction.pose)
    if not violations:
        return None
    score = max(result.threshold, *(one.score for one in violations))
    return replace(_with_violations(result, violations), score=score)


def _as_unknown(unknown: AnomalyPrediction, limit: float, threshold: float) -> dict[str, Any]:
    """Return the verdict's members, with scores moved so that `limit` becomes `threshold`."""

    def rescaled(scores: ArrayLike) -> NDArray[np.float64]:
        return relative_scores(relative_scores(scores, limit), 1 - threshold)

    return {
        "verdict": "nok",
        "reason": _UNKNOWN_REASON,
        "score": max(float(rescaled(unknown.score)), threshold),
        "label": UNKNOWN,
        "threshold": threshold,
        "image_size_wh": unknown.size_wh,
        "patch_map": rescaled(unknown.patch_map).astype(np.float32),
    }
