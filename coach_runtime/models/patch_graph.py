"""The input of a model that keeps an image's shape, and what it adds to the manifest."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.errors import require_number

_MIN_PATCHES = 2  # Along a side.


@dataclass(frozen=True)
class PatchGrid:
    """Resize the upright RGB image to about the area of a square, in whole patches."""

    size: int
    patch: int

    def __post_init__(self) -> None:
        require_number("size", self.size, 1, 8192)
        require_number("patch", self.patch, 1, self.size // _MIN_PATCHES)

    def apply(self, image: Image.Image) -> NDArray[np.uint8]:
        side = self.size / self.patch
        across = side * math.sqrt(image.width / image.height)
        across = min(max(across, _MIN_PATCHES), side**2 / _MIN_PATCHES)
        size = round(across) * self.patch, round(side**2 / across) * self.patch
        return np.array(image.resize(size, Image.Resampling.BICUBIC))


@dataclass(frozen=True)
class InspectorDescription:
    preprocessing: PatchGrid
    classes: list[str]
    good_classes: list[str]
    threshold: float = 0.5  # A part is faulty from this score up.

    def as_fields(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"thresholds": {"nok": fields.pop("threshold")}, "precisions": {}} | fields

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        classes = fields["classes"]
        good = fields["good_classes"]
        threshold = fields["thresholds"]["nok"]
        require_number("the threshold", threshold, 0.0, 1.0)
        if not (all(isinstance(name, str) for name in classes) and set(good) <= set(classes)):
            raise ValueError("classes must be names, with good_classes among them")
        return cls(PatchGrid(**fields["preprocessing"]), classes, good, threshold)
