"""Chooses where `anomaly` and `classifier` look closely, and at what resolution."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.contract.labels import SortedSplit, Split
from coach_pipeline.contract.recipes.patches import PatchParams
from coach_runtime.models.patch_graph import WHOLE, CroppedGrid, squeezed_length
from coach_runtime.sampling import spread

PATCH = 14
_IMAGES = 24
_THUMBNAIL, _BORDER = 96, 4  # Pixels.
_MIN_DIFFERENCE = 24  # Of a part's colour from the background's, in grey levels.
_BORDER_SHARE = 0.8  # A part may touch the rest of the border.
_STRAYS = 0.1  # The share of the boxes that may reach further, as a shadow makes them.
_MARGIN = 0.03  # Of a side.
_WORTH_CROPPING = 0.75  # The most of the image's area that may be left.
_MAX_ENLARGED = 350  # Smaller images gain from this size, and lose from a larger one.
_FINE_TEXTURE_SIZE = 644
_FINE_TEXTURE = 4  # Grey levels that shrinking takes from most pixels.
_WINDOW = 512  # Pixels in the middle of the crop, where the texture is measured.
Box = tuple[float, ...]  # In shares of the image.


def choose_framing(
    sizes: Mapping[str, int], train: Split, stated: Mapping[str, Any], emit: Listener
) -> dict[str, Any]:
    """Return the `crop` and `image_size`, and say what was chosen. `sizes` are the presets'."""
    assert isinstance(train, SortedSplit)
    params = PatchParams.model_validate(stated)
    size_wh = train.usual_size
    good = [sample for sample in train.samples if not train.is_faulty(sample)]
    samples = spread(good or train.samples, _IMAGES)

    if params.crop is None:
        crop = find_parts([thumbnail(sample.open()) for sample in samples])
        pixels = [round(share * side) for share, side in zip(crop, size_wh * 2, strict=True)]
        if crop != WHOLE:
            params = params.model_copy(update={"crop": pixels})
            emit(Notice(message=f"Chose crop: {pixels}, because the parts lie there."))
    crop = params.crop_in_shares(size_wh)
    if params.image_size:
        return {"crop": params.crop}

    full_size = math.sqrt(math.prod(size_wh) * _area_left(crop))
    size = sizes[params.preset]
    reason = f"the preset is {params.preset}"
    native_size = _in_whole_patches(full_size)
    if size > _largest_useful(full_size):
        size = _largest_useful(full_size)
        reason = "the images have no more detail than that"
    elif params.preset == "balanced" and size < full_size:
        losses = [lost_by_shrinking(one.open(), crop, full_size / size) for one in samples[::4]]
        if np.median(losses) >= _FINE_TEXTURE:
            size = min(_FINE_TEXTURE_SIZE, native_size)
            reason = "the surface has a fine texture, which a smaller input would blur"
    columns, rows = CroppedGrid(size, PATCH, crop).sides(size_wh)
    seen = f"A patch is {PATCH * full_size / size:.0f} pixels wide"
    tiles = f"in {columns.tiles} x {rows.tiles} tile(s)"
    emit(Notice(message=f"Chose image_size: {size}, because {reason}. {seen}, {tiles}."))
    return {"crop": params.crop, "image_size": size}


def choose_grid(
    thumbnails: list[NDArray[np.float32]], size_wh: tuple[int, int], size: int
) -> CroppedGrid:
    """Frame photos that have no labels, at up to that size."""
    crop = find_parts(thumbnails)
    full_size = math.sqrt(math.prod(size_wh) * _area_left(crop))
    return CroppedGrid(min(size, _largest_useful(full_size)), PATCH, crop)


def find_parts(thumbnails: list[NDArray[np.float32]]) -> Box:
    """Return the box around all the parts, or the whole image unless they lie on a background."""
    boxes = [box for box in map(_part_box, thumbnails) if box]
    if len(boxes) < len(thumbnails):
        return WHOLE
    corners = np.array(boxes)
    first = (np.quantile(corners[:, :2], _STRAYS, axis=0) - _MARGIN).clip(0, 1)
    last = (np.quantile(corners[:, 2:], 1 - _STRAYS, axis=0) + _MARGIN).clip(0, 1)
    box = (*first.tolist(), *last.tolist())
    return box if _area_left(box) <= _WORTH_CROPPING else WHOLE


def lost_by_shrinking(image: Image.Image, crop: Box, factor: float) -> float:
    """Return the median change, in grey levels, from shrinking the image and enlarging it again."""
    left, top, right, bottom = np.multiply(crop, image.size * 2)
    centre = np.array([left + right, top + bottom]) / 2
    reach = np.minimum([right - left, bottom - top], _WINDOW).clip(min=2) / 2
    window = image.crop((*(centre - reach), *(centre + reach))).convert("L")
    small = window.resize([math.ceil(side / factor) for side in window.size])
    return float(np.median(np.asarray(ImageChops.difference(window, small.resize(window.size)))))


def thumbnail(image: Image.Image) -> NDArray[np.float32]:
    return np.asarray(image.resize((_THUMBNAIL,) * 2, Image.Resampling.BOX), np.float32)


def _in_whole_patches(size: float) -> int:
    return math.ceil(size / PATCH) * PATCH


def _largest_useful(full_size: float) -> int:
    return max(_in_whole_patches(full_size), _MAX_ENLARGED)


def _part_box(pixels: NDArray[np.float32]) -> Box | None:
    """Return the box around what differs from the image's border, if anything does."""
    is_border = np.ones(pixels.shape[:2], np.bool_)
    is_border[_BORDER:-_BORDER, _BORDER:-_BORDER] = False
    difference = abs(pixels - np.median(pixels[is_border], axis=0)).max(axis=2)
    least = max(3 * np.quantile(difference[is_border], _BORDER_SHARE), _MIN_DIFFERENCE)
    is_part = difference > least
    columns, rows = (np.flatnonzero(is_part.sum(axis=axis) > 1) for axis in (0, 1))
    if not (len(columns) and len(rows)):
        return None
    return tuple(np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) / _THUMBNAIL)


def _area_left(crop: Box) -> float:
    left, top, right, bottom = crop
    return squeezed_length(left, right) * squeezed_length(top, bottom)
