"""`decide`: the one function that turns a prediction into a verdict."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from coach_runtime.images.detections import Detections
from coach_runtime.verdicts.frame_checks import FrameChecks, FrameLimits
from coach_runtime.verdicts.frames import Floats, Frame
from coach_runtime.verdicts.profile import Profile
from coach_runtime.verdicts.results import (
    UNKNOWN,
    AnomalyVerdict,
    ClassVerdict,
    DetectorVerdict,
    Outcome,
    UnknownVerdict,
    Verdict,
)
from coach_runtime.verdicts.rules import Rules

NOK = "nok"  # The name of the main threshold of `anomaly` and `classifier`.
_SEVERITY = {"ok": 0, "error": 1, "nok": 2}


@dataclass(frozen=True, eq=False, kw_only=True)
class Prediction:
    """What a model saw in one image, with no threshold applied."""

    embedding: Floats | None = None
    frame: Frame | None = None  # Without one, no frame is checked.


@dataclass(frozen=True, eq=False)
class DetectorPrediction(Prediction):
    candidates: Detections  # Those under their thresholds show how near a part came to them.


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

    thresholds: Mapping[str, float]  # A detector's by class. Others have `nok`, and `unknown`.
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


def decide(prediction: Prediction, point: OperatingPoint) -> Verdict:
    """Return the verdict. `ok` takes a usable frame too, but a `nok` stands on any that shows."""
    frame = prediction.frame
    if frame is None:
        return judge(prediction, point)
    if fault := point.unjudgeable(frame):
        return Verdict("error", fault, frame=frame)
    result = judge(prediction, point)
    fault = point.unusable(frame) if result.verdict == "ok" else None
    return Verdict("error", fault, frame=frame) if fault else replace(result, frame=frame)


def worst(views: Iterable[Verdict]) -> Verdict:
    """Return the verdict that stands for a part with several views: nok, then error, then ok."""
    return max(views, key=lambda one: (_SEVERITY[one.verdict], one.score or 0))


def judge(prediction: Prediction, point: OperatingPoint) -> Verdict:
    """Apply the thresholds and rules alone. The result is `ok` or `nok`, and has a score."""
    match prediction:
        case DetectorPrediction():
            return _judge_detections(prediction.candidates, point)
        case AnomalyPrediction():
            return _judge_anomaly(prediction, point)
        case ClassPrediction():
            return _judge_classes(prediction, point)
    raise TypeError(f"{type(prediction).__name__} gives no verdict.")


def score_of(prediction: Prediction, point: OperatingPoint) -> float:
    """Return the score that the main threshold applies to, without the work of finding regions."""
    if isinstance(prediction, AnomalyPrediction | ClassPrediction):
        return prediction.score
    score = judge(prediction, point).score
    assert score is not None
    return score


def is_unknown(prediction: Prediction, point: OperatingPoint) -> bool:
    """Tell whether a part is too unlike the good ones to pass, whatever class it has."""
    unknown = prediction.unknown if isinstance(prediction, ClassPrediction) else None
    return bool(
        unknown and UNKNOWN in point.thresholds and unknown.score >= point.thresholds[UNKNOWN]
    )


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
    if point.rules != Rules() and result.regions and not point.rules.kept(result.regions):
        reason = f"{result.reason} By the rules, none of its regions counts."
        return replace(result, verdict="ok", reason=reason)
    return result


def _judge_classes(prediction: ClassPrediction, point: OperatingPoint) -> ClassVerdict:
    """Label the part with the likeliest class that agrees with its verdict."""
    verdict, reason = _compare(prediction.score, point.thresholds[NOK])
    if verdict == "ok" and is_unknown(prediction, point):
        return _reject_as_unknown(prediction, point)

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


def _reject_as_unknown(prediction: ClassPrediction, point: OperatingPoint) -> UnknownVerdict:
    """Return the verdict, with scores moved to the scale that the main threshold is on."""
    unknown = prediction.unknown
    assert unknown
    threshold = point.thresholds[NOK]

    def rescaled(scores: ArrayLike) -> NDArray[np.float64]:
        return relative_scores(relative_scores(scores, point.thresholds[UNKNOWN]), 1 - threshold)

    return UnknownVerdict(
        "nok",
        "It fits no class of defect, but is unlike any good part.",
        max(float(rescaled(unknown.score)), threshold),
        UNKNOWN,
        threshold=threshold,
        image_size_wh=unknown.size_wh,
        patch_map=rescaled(unknown.patch_map).astype(np.float32),
        probabilities=prediction.probabilities,
    )


def _judge_detections(candidates: Detections, point: OperatingPoint) -> DetectorVerdict:
    def limits(some: Detections) -> NDArray[np.float32]:
        return np.array([point.thresholds[name] for name in some.labels.tolist()], np.float32)

    rules = point.rules
    found = candidates[candidates.scores >= limits(candidates)]
    kept = rules.kept(candidates)
    if miscount := rules.miscount(kept[kept.scores >= limits(kept)]):
        name, count = miscount
        reason = f"It has {count} of {name}, and needs {rules.count[name]}."
        return DetectorVerdict("nok", reason, 1, name, detections=found)
    defects = rules.defects(kept)
    scores = relative_scores(defects.scores, limits(defects))
    score = float(scores.max(initial=0))
    if score < DetectorVerdict.threshold:
        reason = "No defect that counts was found." if found else "No defect was found."
        return DetectorVerdict("ok", reason, score, detections=found)
    surest = defects[int(scores.argmax())]
    reason = f"Found {surest.label}, with confidence {surest.score:.2f}."
    return DetectorVerdict("nok", reason, score, surest.label, detections=found)
