"""Chooses from the labels the input's size and shape, tiles, crops, and how long to train."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.labels import Sample, Split
from coach_pipeline.contract.recipes.compact import CompactParams
from coach_runtime.errors import SettingsError
from coach_runtime.images.decoding import Preprocessing
from coach_runtime.images.masks import mask_area
from coach_runtime.images.tiling import Tiling, tiles_of
from coach_trainer.recipes.compact.network import STRIDES

_STEP = STRIDES[-1]  # Every side is a multiple of this.
_SMALL, _LARGE = 20, 90  # Percentiles of the objects' sizes.
_THIN_BOX, _THIN_MASK = 3, 10  # An object counts as no larger than so many times its thickness.
_LINE_FILL = 1 / 3  # A line's mask covers less of its box than this.
_ENLARGED, _MAX_ENLARGEMENT = 0.7, 2
_DETAIL, _MAX_SHRINK = 8, 0.5  # Large objects keep this many times the size that small ones get.
_MAX_INPUT, _TILE = 1024, 768  # Sides of a square of that area. Memory grows with it.
_MAX_SIDE = 4096
_MAX_GRAPH_SIDE = 8192  # The most that a manifest may hold.
_MAX_WHOLE = 384  # A larger input is learnt from crops, so that the time goes to the objects.
_MIN_CROP, _MAX_CROP = 160, 384
_CONTEXT = 1.5  # A crop's side, over that of a large object.
Floats = NDArray[np.float64]
_MAX_VIEWS = 2_000_000
_LARGE_DATASET, _MAX_MORE_TIME = 1500, 2  # Beyond so many images, time grows by their square root.
_TIME_WITH_MASKS = 1.5
# The export and the evaluation take these seconds, or this share of a short limit.
_RESERVED_SECONDS, _RESERVED_SHARE = 75, 0.4


@dataclass(frozen=True)
class Plan:
    preprocessing: Preprocessing
    tiling: Tiling | None
    crop_wh: tuple[int, int]
    has_masks: bool
    has_lines: bool  # Whether every class is outlined and thin, as cracks are.

    @property
    def is_cropped(self) -> bool:
        return self.crop_wh != self.preprocessing.size_wh

    def working_size(self, sample: Sample) -> tuple[int, int]:
        """Return the whole image's size, at the scale at which the model sees it."""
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


def make_plan(train: Split, params: CompactParams, size_is_longer_side: bool = False) -> Plan:
    """Choose what the parameters leave open. See `Job` for `size_is_longer_side`."""
    has_masks = params.masks and train.has_masks
    image = np.median([(s.width, s.height) for s in train.samples], axis=0)
    objects = _measure_objects(train, image)
    scale = _scale(image, objects, params, has_masks)
    tile_size = params.tile_size
    if not (tile_size or params.image_size) and _needs_tiles(image * scale):
        short = min(image.min() * scale, _TILE)
        tile_size = round(min(_TILE**2 / short, _MAX_SIDE / 2) / scale)
    part = np.minimum(image, tile_size or math.inf)
    if params.image_size and size_is_longer_side:
        scale = params.image_size / part.max()
    elif params.image_size:
        scale = _scale_to_area(part, params.image_size)
    elif _needs_tiles(part * scale):
        scale = min(_MAX_INPUT / math.sqrt(part.prod()), _MAX_SIDE / part.max())
    width, height = crop = _rounded(part * scale)
    if width * height > _MAX_WHOLE**2:
        wanted = (_CONTEXT * scale * _large(objects)).clip(_MIN_CROP).clip(max=crop)
        crop = _rounded(wanted * min(_MAX_CROP / math.sqrt(wanted.prod()), 1))
    tiling = Tiling(tile_size, params.tile_overlap) if tile_size else None
    has_lines = has_masks and all(map(_are_lines, objects))
    return Plan(Preprocessing(width, "bilinear", height), tiling, crop, has_masks, has_lines)


@dataclass(frozen=True)
class Schedule:
    epochs: int
    epoch_size: int
    minutes: float  # 0 for no limit.

    @property
    def training_seconds(self) -> float | None:
        seconds = 60 * self.minutes
        return seconds - min(_RESERVED_SECONDS, _RESERVED_SHARE * seconds) or None

    def __str__(self) -> str:
        limit = f", or as many as fit a time_limit of {self.minutes:g} minutes"
        views = f"{self.epochs} epochs of {self.epoch_size:,} views"
        return views + limit if self.minutes else views


def make_schedule(images: int, has_masks: bool, params: CompactParams) -> Schedule:
    preset = params.presets[params.preset]
    views = min(max(preset.views_of_each * images, preset.fewest_views), _MAX_VIEWS)
    # By the default number of epochs, so that asking for more of them trains for longer.
    size = math.ceil(views / type(params)().num_epochs / params.batch_size) * params.batch_size
    limit = params.time_limit
    if limit is None:
        for_images = np.clip(math.sqrt(images / _LARGE_DATASET), 1, _MAX_MORE_TIME)
        limit = round(preset.minutes * for_images * (_TIME_WITH_MASKS if has_masks else 1))
    return Schedule(params.num_epochs, params.epoch_size or size, limit)


def _measure_objects(train: Split, image: Floats) -> list[Floats]:
    """Return each class's objects' widths, heights and thicknesses, in images of that size."""
    by_class = defaultdict[int, list[Floats]](list)
    for sample in train.samples:
        scales = image / (sample.width, sample.height)
        for a in sample.annotations:
            sides = a.box_xywh[2:]
            if not a.crowd and min(sides) > 0:
                thickness = mask_area(a.mask) / math.hypot(*sides) if a.mask else math.inf
                by_class[a.label].append(np.append(sides * scales, thickness * scales.min()))
    return [*map(np.array, by_class.values())] or [np.append(image, math.inf)[None]]


def _are_lines(of_class: Floats) -> bool:
    width, height, thickness = of_class.T
    return bool(np.median(thickness * np.hypot(width, height) / (width * height)) < _LINE_FILL)


def _large(objects: list[Floats]) -> Floats:
    return np.asarray(np.percentile(np.concatenate(objects)[:, :2], _LARGE, axis=0))


def _scale(image: Floats, objects: list[Floats], params: CompactParams, has_masks: bool) -> float:
    """Return the least scale at which the small objects of every class still show."""
    preset = params.presets[params.preset]
    wanted = preset.small_object

    def small(of_class: Floats) -> float:
        width, height, thickness = of_class.T
        limits = _THIN_BOX * np.minimum(width, height), (_THIN_MASK * thickness).clip(wanted)
        return float(np.percentile(np.min([np.sqrt(width * height), *limits], axis=0), _SMALL))

    # Among many classes, one with a few odd boxes must not set the cost of all.
    for_small = wanted / np.percentile([*map(small, objects)], 10, method="lower")
    if for_small > 1:  # Enlarging adds no detail, so less of it will do.
        for_small = np.clip(_ENLARGED * for_small, 1, _MAX_ENLARGEMENT)
    # A box does not say how fine its scratch is, so an image shrinks far only for large objects.
    for_detail = min(_DETAIL * wanted / _large(objects).max(), _MAX_SHRINK)
    # Where most objects are small, what tells their classes apart is smaller still.
    usual = np.median(np.sqrt(np.concatenate(objects)[:, :2].prod(axis=1)))
    for_usual = min(preset.usual_object / usual, 1)
    least_side = preset.least_side_with_masks if has_masks else preset.least_side
    return float(max(for_small, for_detail, for_usual, least_side / math.sqrt(image.prod())))


def _scale_to_area(part: Floats, image_size: int) -> float:
    """Return the scale that gives the part the area of a square of that side."""
    side = math.sqrt(part.prod())
    largest = math.floor(_MAX_GRAPH_SIDE * side / part.max())
    if image_size > largest:
        raise SettingsError(
            f"image_size={image_size} would make these images over {_MAX_GRAPH_SIDE:,} pixels "
            f"long. Give at most {largest}, or set tile_size."
        )
    return image_size / side


def _needs_tiles(size: Floats) -> bool:
    return bool(size.prod() > _MAX_INPUT**2 or size.max() > _MAX_SIDE)


def _rounded(size: Floats) -> tuple[int, int]:
    width, height = (max(round(side / _STEP), 2) * _STEP for side in size.tolist())
    return width, height
