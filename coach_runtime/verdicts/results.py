"""A part, and the verdict on it with what led to that."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from PIL import Image

from coach_runtime.errors import InputError
from coach_runtime.images.decoding import ImageSource, open_image
from coach_runtime.images.detections import Detections
from coach_runtime.images.drawing import enlarged, with_heatmap
from coach_runtime.images.masks import components, encode_window
from coach_runtime.verdicts.frames import Floats, Frame

Outcome = Literal["ok", "nok", "error"]
ANOMALY = "anomaly"
UNKNOWN = "unknown"  # The label of a defect that fits no class.
# An anomaly's heat map is drawn from a share of the threshold between these two.
_MIN_COLD, _MAX_COLD = 0.75, 0.99
_HOT = 1.4  # How far past that it is fully red, as a multiple of the way to the threshold.


@dataclass(frozen=True, eq=False)
class Part:
    """What gets a verdict: an id, and one or more images by the name of their view."""

    id: str | None
    views: Mapping[str, ImageSource]

    def __post_init__(self) -> None:
        if not (isinstance(self.views, Mapping) and self.views):
            raise InputError("A part needs its images by view, such as {'top': 'part.jpg'}.")


@dataclass(frozen=True, eq=False)
class Verdict:
    """The verdict on one part. An `error` has only these members."""

    verdict: Outcome
    reason: str
    score: float | None = None  # From 0 to 1. Higher is more surely faulty.
    label: str | None = None  # The class that decided.
    _: KW_ONLY
    part_id: str | None = None
    view: str | None = None  # The one that decided.
    model_version: int | None = None  # None for a run's model.
    model_sha256: str | None = None
    frame: Frame | None = field(default=None, repr=False)
    bit_depth: int | None = field(default=None, repr=False)  # The model's.
    # The rows of `regions`, or else of `detections`, that break a rule, and how. None: no rules.
    violations: Mapping[int, str] | None = field(default=None, repr=False)

    def draw(self, image: ImageSource) -> Image.Image:
        """Return a copy of the image, which may have been resized, with what was found over it."""
        return self._draw_on(open_image(image, bit_depth=self.bit_depth))

    def to_dict(self) -> dict[str, Any]:
        """Return the line that `coach predict` writes."""
        part = {} if self.view is None else {"part_id": self.part_id, "view": self.view}
        return part | {
            "verdict": self.verdict,
            "score": self.score and round(self.score, 6),
            "label": self.label,
            "reason": self.reason,
            "model_version": self.model_version,
            "model_sha256": self.model_sha256,
        }

    def _draw_on(self, picture: Image.Image) -> Image.Image:
        return picture.copy()


@dataclass(frozen=True, eq=False, kw_only=True)
class DetectorVerdict(Verdict):
    """Its score is that of the surest defect, scaled so that its class's threshold gives 0.5."""

    detections: Detections  # As `infer` gives them, whether or not they count.
    threshold = 0.5

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {
            "detections": _describe(self.detections, self._broken_by_detections)
        }

    @property
    def _broken_by_detections(self) -> Mapping[int, str] | None:
        return None if isinstance(self, AnomalyVerdict) else self.violations

    def _draw_on(self, picture: Image.Image) -> Image.Image:
        return self.detections.draw(picture)


@dataclass(frozen=True, eq=False, kw_only=True)
class HeatmapVerdict(Verdict):
    threshold: float
    image_size_wh: tuple[int, int]
    patch_map: Floats = field(repr=False)

    @cached_property
    def heatmap(self) -> Floats:
        """(height, width), at the image's own size."""
        return enlarged(self.patch_map, self.image_size_wh)

    def _draw_on(self, picture: Image.Image) -> Image.Image:
        return with_heatmap(picture, self.patch_map)


@dataclass(frozen=True, eq=False, kw_only=True)
class ClassVerdict(HeatmapVerdict):
    """Its score is the probability of all faulty classes. Its heat map is where it looked."""

    probabilities: dict[str, float]

    @property
    def focus(self) -> list[int]:
        """The box around the hottest place of the heat map, in the image's pixels."""
        heat = self.patch_map
        row, column = np.unravel_index(heat.argmax(), heat.shape)
        boxes = (one.box for one in components(heat >= (heat.min() + heat.max()) / 2))
        box = next(b for b in boxes if b[0] <= column < b[2] and b[1] <= row < b[3])
        scale = np.tile(np.divide(self.image_size_wh, heat.shape[::-1]), 2)
        return [round(value) for value in (scale * box).tolist()]

    def to_dict(self) -> dict[str, Any]:
        rounded = {name: round(value, 6) for name, value in self.probabilities.items()}
        return super().to_dict() | {"probabilities": rounded}


@dataclass(frozen=True, eq=False, kw_only=True)
class AnomalyVerdict(HeatmapVerdict):
    """Its heat map is each place's distance from the good parts, on the scale of the score."""

    @cached_property
    def regions(self) -> Detections:
        """Where the heat map of a part over the threshold reaches it: boxes, masks and areas."""
        found = []
        if (self.score or 0) >= self.threshold:
            # Enlarging can flatten a peak to just under the threshold.
            found = list(components(self.heatmap >= min(self.threshold, self.heatmap.max())))
        peaks = [
            self.heatmap[one.top : one.box[3], one.left : one.box[2]][one.mask].max()
            for one in found
        ]
        size = self.image_size_wh
        regions = Detections(
            np.array([one.box for one in found], np.float32).reshape(-1, 4),
            np.array(peaks, np.float32),
            np.full(len(found), self.label or ANOMALY),
            (1,) * len(found),
            size,
            tuple(encode_window(one.mask, (one.left, one.top), size) for one in found),
        )
        return regions[np.argsort(-regions.scores, kind="stable")]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"regions": _describe(self.regions, self.violations)}

    def _draw_on(self, picture: Image.Image) -> Image.Image:
        shares = self.patch_map / max(self.threshold, 1e-6)
        # On some scales a plain surface is close to the threshold, and must not hide the defect.
        cold = float(np.clip((np.median(shares) + 1) / 2, _MIN_COLD, _MAX_COLD))
        return with_heatmap(picture, (shares - cold) / (_HOT * (1 - cold)))


@dataclass(frozen=True, eq=False, kw_only=True)
class UnknownClassVerdict(AnomalyVerdict, ClassVerdict):
    """A classifier's `nok` for a part that is unlike any good one, with regions as an anomaly's."""


@dataclass(frozen=True, eq=False, kw_only=True)
class UnknownDetectorVerdict(AnomalyVerdict, DetectorVerdict):
    """A detector's `nok` for a part that is unlike any good one, with regions as an anomaly's."""

    def _draw_on(self, picture: Image.Image) -> Image.Image:
        return self.detections.draw(super()._draw_on(picture))


def _describe(found: Detections, violations: Mapping[int, str] | None) -> list[dict[str, Any]]:
    rows = []
    for number, (one, area) in enumerate(zip(found, found.areas.tolist(), strict=True)):
        box = [round(value, 2) for value in one.box]
        row = {"label": one.label, "score": round(one.score, 6), "box": box, "area": round(area)}
        if violations is not None:
            row["violation"] = violations.get(number)
        rows.append(row | {"segmentation": one.mask_rle} if one.mask_rle else row)
    return rows
