"""The verdict on one part, with what led to it."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from coach_pipeline.verdicts.frames import Frame
from coach_pipeline.verdicts.rules import Rules
from coach_pipeline.vision.components import components
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.drawing import with_heatmap
from coach_pipeline.vision.images import ImageSource, open_image
from coach_pipeline.vision.masks import encode_window

Verdict = Literal["ok", "nok", "error"]
ANOMALY = "anomaly"
_COLD = 0.75  # An anomaly's heat map is drawn from this share of the threshold up.


def enlarged(patch_map: NDArray[Any], size_wh: tuple[int, int]) -> NDArray[np.float32]:
    image = Image.fromarray(np.asarray(patch_map, np.float32))
    return np.array(image.resize(size_wh, Image.Resampling.BILINEAR))


@dataclass(frozen=True, eq=False)
class Inspection(ABC):
    score: float | None  # From 0 to 1. Higher is more surely faulty.
    _: KW_ONLY
    model_version: int | None = None  # None for a run's model.
    model_sha256: str | None = None
    _bit_depth: int | None = field(default=None, repr=False)
    _frame: Frame | None = field(default=None, repr=False)

    @property
    @abstractmethod
    def verdict(self) -> Verdict: ...

    @property
    @abstractmethod
    def reason(self) -> str: ...

    @property
    def label(self) -> str | None:
        """The class that decided."""
        return None

    def draw(self, image: ImageSource) -> Image.Image:
        """A copy of the image, which may have been resized, with what was found over it."""
        return self._open(image).copy()

    def _open(self, image: ImageSource) -> Image.Image:
        return open_image(image, bit_depth=self._bit_depth)

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "score": self.score and round(self.score, 6),
            "label": self.label,
            "reason": self.reason,
            "model_version": self.model_version,
            "model_sha256": self.model_sha256,
        }


@dataclass(frozen=True, eq=False)
class FailedInspection(Inspection):
    """Of a part that could not be judged."""

    score: None = field(default=None, init=False)
    _cause: str

    @property
    def verdict(self) -> Verdict:
        return "error"

    @property
    def reason(self) -> str:
        return self._cause


@dataclass(frozen=True, eq=False)
class DetectionResult(Inspection):
    """Its score is that of the surest defect, scaled so that its class's threshold gives 0.5."""

    score: float
    detections: Detections  # As `infer` gives them, whether or not they count.
    _label: str | None
    _reason: str
    threshold = 0.5

    @property
    def verdict(self) -> Verdict:
        return "ok" if self.score < self.threshold else "nok"

    @property
    def label(self) -> str | None:
        return self._label

    @property
    def reason(self) -> str:
        return self._reason

    def draw(self, image: ImageSource) -> Image.Image:
        return self.detections.draw(self._open(image))

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"detections": _described(self.detections)}


def relative_scores(scores: ArrayLike, thresholds: ArrayLike) -> NDArray[np.float64]:
    """With their odds divided by those of their thresholds. Reaching one gives 0.5 or more."""
    score, threshold = np.asarray(scores, np.float64), np.asarray(thresholds, np.float64)
    above, below = score * (1 - threshold), threshold * (1 - score)
    return np.divide(above, above + below, np.full_like(above, 0.5), where=above + below > 0)


def _described(found: Detections) -> list[dict[str, Any]]:
    return [
        {"label": one.label, "score": round(one.score, 6), "box": [round(v, 2) for v in one.box]}
        | {"area": round(area)}
        | ({"segmentation": one.mask_rle} if one.mask_rle else {})
        for one, area in zip(found, found.areas.tolist(), strict=True)
    ]


@dataclass(frozen=True, eq=False)
class HeatmapResult(Inspection):
    score: float
    threshold: float
    image_size_wh: tuple[int, int]
    _patch_map: NDArray[np.float32] = field(repr=False)

    @property
    def verdict(self) -> Verdict:
        return "ok" if self.score < self.threshold else "nok"

    @property
    def reason(self) -> str:
        relation = "is under" if self.score < self.threshold else "reaches"
        return f"Its score, {self.score:.3f}, {relation} the threshold, {self.threshold:.3f}."

    @cached_property
    def heatmap(self) -> NDArray[np.float32]:
        """(height, width), at the image's own size."""
        return enlarged(self._patch_map, self.image_size_wh)

    def draw(self, image: ImageSource) -> Image.Image:
        return with_heatmap(self._open(image), self._patch_map)


@dataclass(frozen=True, eq=False)
class Classification(HeatmapResult):
    """Its score is the probability of all faulty classes. Its heat map is where it looked."""

    probabilities: dict[str, float]
    _good_classes: list[str] = field(repr=False)

    @property
    def label(self) -> str:
        is_good = self.verdict == "ok"
        ranks = {
            c: ((c in self._good_classes) == is_good, p) for c, p in self.probabilities.items()
        }
        return max(ranks, key=ranks.__getitem__)

    def to_dict(self) -> dict[str, Any]:
        rounded = {name: round(value, 6) for name, value in self.probabilities.items()}
        return super().to_dict() | {"probabilities": rounded}


@dataclass(frozen=True, eq=False)
class AnomalyResult(HeatmapResult):
    """Its heat map is each place's distance from the good parts, on the scale of the score."""

    _rules: Rules = field(default_factory=Rules, repr=False)

    @property
    def verdict(self) -> Verdict:
        return "ok" if self.score < self.threshold or self._is_excused else "nok"

    @property
    def reason(self) -> str:
        return super().reason + " By the rules, none of its regions counts." * self._is_excused

    @cached_property
    def _is_excused(self) -> bool:
        return self._rules != Rules() and bool(self.regions) and not self._rules.kept(self.regions)

    @cached_property
    def regions(self) -> Detections:
        """Where the heat map of a part over the threshold reaches it: boxes, masks and areas."""
        found, size = [], self.image_size_wh
        if self.score >= self.threshold:  # Enlarging can flatten a peak to just under it.
            found = list(components(self.heatmap >= min(self.threshold, self.heatmap.max())))
        peaks = [
            self.heatmap[one.top : one.box[3], one.left : one.box[2]][one.mask].max()
            for one in found
        ]
        regions = Detections(
            np.array([one.box for one in found], np.float32).reshape(-1, 4),
            np.array(peaks, np.float32),
            np.full(len(found), ANOMALY),
            (1,) * len(found),
            size,
            tuple(encode_window(one.mask, (one.left, one.top), size) for one in found),
        )
        return regions[np.argsort(-regions.scores, kind="stable")]

    def draw(self, image: ImageSource) -> Image.Image:
        heat = (self._patch_map / max(self.threshold, 1e-6) - _COLD) / (1.1 - _COLD)
        return with_heatmap(self._open(image), heat)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"regions": _described(self.regions)}
