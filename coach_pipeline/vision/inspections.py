"""The verdict on one part, with what led to it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_pipeline.vision.components import components
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.drawing import with_heatmap
from coach_pipeline.vision.images import ImageSource, open_image
from coach_pipeline.vision.masks import encode_window

ANOMALY = "anomaly"
_COLD = 0.75  # An anomaly's heat map is drawn from this share of the threshold up.


def enlarged(patch_map: NDArray[Any], size_wh: tuple[int, int]) -> NDArray[np.float32]:
    image = Image.fromarray(np.asarray(patch_map, np.float32))
    return np.array(image.resize(size_wh, Image.Resampling.BILINEAR))


@dataclass(frozen=True, eq=False)
class Inspection:
    score: float  # From 0 to 1. Higher is more surely faulty.
    threshold: float
    image_size_wh: tuple[int, int]
    _patch_map: NDArray[np.float32] = field(repr=False)

    @property
    def verdict(self) -> Literal["ok", "nok"]:
        return "ok" if self.score < self.threshold else "nok"

    @property
    def label(self) -> str | None:
        """The class that decided."""
        return None

    @cached_property
    def heatmap(self) -> NDArray[np.float32]:
        """(height, width), at the image's own size."""
        return enlarged(self._patch_map, self.image_size_wh)

    def draw(self, image: ImageSource) -> Image.Image:
        """A copy of the image, which may have been resized, with the heat map over it."""
        return with_heatmap(open_image(image), self._patch_map)

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "score": round(self.score, 6), "label": self.label}


@dataclass(frozen=True, eq=False)
class Classification(Inspection):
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
class AnomalyResult(Inspection):
    """Its heat map is each place's distance from the good parts, on the scale of the score."""

    @cached_property
    def regions(self) -> Detections:
        """Where the heat map reaches the threshold, with boxes, masks and areas. None if ok."""
        found, size = [], self.image_size_wh
        if self.verdict == "nok":  # Enlarging can flatten a peak to just under the threshold.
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
        return with_heatmap(open_image(image), heat)

    def to_dict(self) -> dict[str, Any]:
        regions = [
            {"box": list(one.box), "area": int(area), "score": round(one.score, 6)}
            for one, area in zip(self.regions, self.regions.areas, strict=True)
        ]
        return super().to_dict() | {"regions": regions}
