"""Chooses the input's size and shape, tiles and training crops from the labels."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from coach_pipeline.contract.recipes.compact import CompactParams
from coach_pipeline.vision.images import Preprocessing
from coach_pipeline.vision.labels import Sample, Split
from coach_pipeline.vision.tiling import Tiling, tiles_of
from coach_trainer.recipes.compact.network import STRIDES

_STEP = STRIDES[-1]  # Every side is a multiple of this.
# By preset, in pixels of the input: the size that a small object gets, and the least side of a
# square of the input's area, without and with masks.
_SIZES = {"fast": (14, 192, 224), "balanced": (20, 224, 288), "best": (28, 320, 416)}
_SMALL, _LARGE = 20, 90  # Percentiles of the objects' sizes.
_THIN = 3  # A thin object counts as no larger than this many times its width.
_MAX_ENLARGEMENT = 2
_MAX_INPUT, _TILE = 1024, 768  # Sides of a square of that area. Memory grows with it.
_MAX_SIDE = 4096
_MAX_WHOLE = 384  # A larger input is learnt from crops, so that the time goes to the objects.
_CROPS = (160, 384)
_CONTEXT = 1.5  # A crop's side, over that of a large object.


@dataclass(frozen=True)
class Plan:
    preprocessing: Preprocessing
    tiling: Tiling | None
    crop_wh: tuple[int, int]
    has_masks: bool

    @property
    def is_cropped(self) -> bool:
        return self.crop_wh != self.preprocessing.size_wh

    def working_size(self, sample: Sample) -> tuple[int, int]:
        """The whole image's, at the scale at which the model sees it."""
        left, top, right, bottom = tiles_of((sample.width, sample.height), self.tiling)[0]
        width, height = self.preprocessing.size_wh
        scales = width / (right - left), height / (bottom - top)
        return round(sample.width * scales[0]), round(sample.height * scales[1])

    def __str__(self) -> str:
        subject = f"tiles of {self.tiling.size} pixels" if self.tiling else "whole images"
        crops = "crops of {} x {} around the objects".format(*self.crop_wh)
        return "{}, resized to {} x {}, and gives {}. It learns from {}".format(
            subject,
            *self.preprocessing.size_wh,
            "boxes and masks" if self.has_masks else "boxes, but no masks",
            crops if self.is_cropped else "the whole input",
        )


def make_plan(train: Split, params: CompactParams) -> Plan:
    has_masks = params.masks and train.has_masks
    image = np.median([(s.width, s.height) for s in train.samples], axis=0)
    by_class = defaultdict[int, list[np.ndarray]](list)  # As if every image had the median size.
    for sample in train.samples:
        for a in sample.annotations:
            if not a.crowd and min(a.box_xywh[2:]) > 0:
                by_class[a.label].append(a.box_xywh[2:] * image / (sample.width, sample.height))
    sizes = [np.array(sides) for sides in by_class.values()] or [image[None]]

    scale = _scale(image, sizes, params, has_masks)
    tile_size = params.tile_size
    if not (tile_size or params.image_size) and _needs_tiles(image * scale):
        short = min(image.min() * scale, _TILE)
        tile_size = round(min(_TILE**2 / short, _MAX_SIDE / 2) / scale)
    part = np.minimum(image, tile_size or math.inf)
    if params.image_size:
        scale = params.image_size / part.max()
    elif _needs_tiles(part * scale):
        scale = min(_MAX_INPUT / math.sqrt(part.prod()), _MAX_SIDE / part.max())
    width, height = _rounded(part * scale)

    crop = width, height
    if width * height > _MAX_WHOLE**2:
        large = np.percentile(np.concatenate(sizes), _LARGE, axis=0) * scale
        crop = _rounded(np.minimum((_CONTEXT * large).clip(*_CROPS), crop))
    tiling = Tiling(tile_size, params.tile_overlap) if tile_size else None
    return Plan(Preprocessing(width, "bilinear", height), tiling, crop, has_masks)


def _scale(
    image: np.ndarray, sizes: list[np.ndarray], params: CompactParams, has_masks: bool
) -> float:
    """The least at which the small objects of every class still show."""
    wanted, *least_sides = _SIZES[params.preset]
    extents = [np.minimum(np.sqrt(s.prod(axis=1)), _THIN * s.min(axis=1)) for s in sizes]
    # Among many classes, one with a few odd boxes must not set the cost of all.
    small = np.percentile([np.percentile(e, _SMALL) for e in extents], 10, method="lower")
    least = least_sides[has_masks] / math.sqrt(image.prod())
    return float(max(min(wanted / small, _MAX_ENLARGEMENT), least))


def _needs_tiles(size: np.ndarray) -> bool:
    return bool(size.prod() > _MAX_INPUT**2 or size.max() > _MAX_SIDE)


def _rounded(size: np.ndarray) -> tuple[int, int]:
    width, height = (max(round(side / _STEP), 2) * _STEP for side in size.tolist())
    return width, height
