"""COCO's three spellings of a mask, as one."""

import re
from array import array
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from coach_runtime.images.masks import Rle

# Groups of up to seven 5-bit digits, where only the last has no "more follows" bit.
_COMPRESSED_COUNT = re.compile(r"[P-o]{0,6}[0-O]")
_MAX_OUTLINE = 5_000_000


def read_mask(segmentation: Any, width: int, height: int) -> Rle:
    """Raises ValueError for a mask that cannot be used. pycocotools' C code trusts its input."""
    try:
        if isinstance(segmentation, dict):
            rle = _from_run_lengths(segmentation, width, height)
        else:
            rle = _from_polygons(segmentation, width, height)
    except (TypeError, KeyError, OverflowError) as error:
        raise ValueError("it is neither a list of polygons nor an RLE") from error
    if not coco_mask.area(rle):
        raise ValueError("it covers no pixel")
    return as_json(rle)


def bounds(segmentation: Any, mask: Rle | None) -> tuple[float, ...]:
    """The box of an object that was given none. It is empty if the outline is of no use."""
    with suppress(TypeError, ValueError, KeyError, OverflowError):
        points = np.concatenate(_outlines(segmentation)).reshape(-1, 2)
        if abs(points).max() < 1e9:
            return tuple(np.concatenate([points.min(0), np.ptp(points, axis=0)]).round(3).tolist())
    return tuple(coco_mask.toBbox(mask).tolist()) if mask else (0.0, 0.0, 0.0, 0.0)


def _outlines(polygons: list[Any]) -> list[NDArray[np.float64]]:
    """Of flat lists or of [x, y] pairs, and of one polygon or several."""
    if not isinstance(polygons[0], list | array) or all(len(point) == 2 for point in polygons):
        polygons = [polygons]
    return [np.array(polygon, dtype=float).ravel() for polygon in polygons]


def _from_polygons(polygons: list[Any], width: int, height: int) -> Rle:
    outlines = [outline for outline in _outlines(polygons) if len(outline) >= 6]
    if not outlines:
        raise ValueError("its polygon has fewer than three points")
    # Rasterising takes memory in proportion to the outline's length.
    reach = 3 * max(width, height)
    if any(len(outline) % 2 or not (abs(outline) <= reach).all() for outline in outlines):
        raise ValueError("its polygon is not pairs of x and y in or near the image")
    if sum(map(len, outlines)) * reach > _MAX_OUTLINE:
        steps = (abs(np.diff(outline.reshape(-1, 2), axis=0)).sum() for outline in outlines)
        if sum(steps) > _MAX_OUTLINE:
            raise ValueError("its outline is millions of pixels long")
    merged: Rle = coco_mask.merge(
        coco_mask.frPyObjects([o.tolist() for o in outlines], height, width)
    )
    return merged


def _from_run_lengths(rle: dict[str, Any], width: int, height: int) -> Rle:
    counts = _decompress(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    whole = all(isinstance(count, int) and count >= 0 for count in counts)
    if list(rle["size"]) != [height, width] or not whole or sum(counts) != width * height:
        raise ValueError(f"its RLE does not cover the image's {width} x {height} pixels")
    packed: Rle = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
    return packed


def _decompress(text: str) -> list[int]:
    groups = _COMPRESSED_COUNT.findall(text)
    if sum(map(len, groups)) != len(text):
        raise ValueError("its RLE text is damaged")
    counts: list[int] = []
    for group in groups:
        bits = 5 * len(group)
        count = sum(((ord(digit) - 48) & 31) << 5 * place for place, digit in enumerate(group))
        if count >> (bits - 1):
            count -= 1 << bits
        # From the fourth on, each is stored as its difference from the one two before.
        counts.append(count + counts[-2] if len(counts) > 2 else count)
    return counts


def as_json(rle: Rle) -> Rle:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}
