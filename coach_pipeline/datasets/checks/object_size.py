"""Whether an object is still there once its image is shrunk for the model."""

import math
from dataclasses import dataclass

from coach_pipeline.contract.labels import Annotation
from coach_runtime.images.masks import mask_area

_MIN_AREA, _MIN_THICKNESS = 64, 2  # A box's, in pixels of the model's input.
_MIN_MASK_THICKNESS = 0.5  # Below this, a line fades into its background.
_MARGIN = 2  # A proposed tile shows the object this many times larger than it must be.
_MIN_TILES = 1.5  # Along the longer side. For less, a larger input is the cheaper cure.
_ROUND_TO = 64


@dataclass(frozen=True)
class InputScale:
    input_size: int | None
    tile_size: int | None = None

    def scales(self, size_wh: tuple[int, int]) -> tuple[float, float]:
        """Across and down, from an image's pixels to the model's. 0 if the model is unknown."""
        width, height = (min(side, self.tile_size or side) for side in size_wh)
        return (self.input_size or 0) / width, (self.input_size or 0) / height

    def tile_for(self, annotation: Annotation, size_wh: tuple[int, int]) -> int | None:
        """A tile size at which it would show well, if the image is large enough to cut."""
        width, height = annotation.box_xywh[2:]
        scale = _MARGIN * max(
            math.sqrt(_MIN_AREA / (width * height)),
            _MIN_THICKNESS / min(width, height),
            _MIN_MASK_THICKNESS / _thickness(annotation),
        )
        side = self.input_size or 0
        tile = max(int(side / scale) // _ROUND_TO * _ROUND_TO, side)
        is_smaller = tile < (self.tile_size or math.inf)
        return tile if is_smaller and tile * _MIN_TILES <= max(size_wh) else None


def is_too_small(annotation: Annotation, across: float, down: float) -> bool:
    width, height = annotation.box_xywh[2] * across, annotation.box_xywh[3] * down
    if width * height < _MIN_AREA or min(width, height) < _MIN_THICKNESS:
        return True
    scale = min(across, down)
    return scale < _MIN_MASK_THICKNESS and _thickness(annotation) * scale < _MIN_MASK_THICKNESS


def _thickness(annotation: Annotation) -> float:
    """A slanting scratch has a large box, and only its mask shows how thin it is."""
    area = mask_area(annotation.mask) if annotation.mask else 0
    return area / math.hypot(*annotation.box_xywh[2:]) if area else math.inf
