"""The contrast of thin lines and spots, which shrinking the image would blur away."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

CHANNELS = 20  # Two scales, darker and brighter, for lines in four directions and for spots.
_MIN_SHRINK = 2  # It halves a sensor's noise.
_MAX_PIXELS = 1_600_000  # At the finer scale.
_REACH = 2  # From a pixel to those that it is compared with.
_ACROSS = (0, _REACH), (_REACH, 0), (_REACH, _REACH), (_REACH, -_REACH)
T = TypeVar("T", bound=np.generic)
Edges = Sequence[float]  # Between the cells along one side, from 0 to 1.


def local_contrast(image: Image.Image, columns: Edges, rows: Edges) -> NDArray[np.uint8]:
    """Return (rows, columns, CHANNELS): the most that a line or a spot in each cell stands out."""
    shrink = math.ceil(math.sqrt(image.width * image.height / _MAX_PIXELS))
    fine = image.reduce(max(shrink, _MIN_SHRINK))
    # Colour takes three times the work, so only the coarse scale has it.
    scales = [fine.convert("L")], fine.reduce(2).split()
    channels = []
    for bands in scales:
        levels = [*map(np.asarray, bands)]
        for signed in (levels, map(np.invert, levels)):
            ridges = reduce(np.maximum, map(_ridges, signed))
            by_row = _band_maxima(ridges.swapaxes(0, 1), rows)
            channels.append(_band_maxima(by_row.transpose(2, 0, 1).copy(), columns))
    return np.concatenate(channels, axis=2).swapaxes(0, 1)


def _ridges(grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return how much brighter each pixel is than both sides: in each direction, then in all.

    An edge is brighter than one side only, so a part's outline hides no speck beside it.
    """
    height, width = grey.shape
    padded = np.pad(grey, _REACH, mode="edge")

    def shifted(down: int, across: int) -> NDArray[np.uint8]:
        return padded[_REACH + down :, _REACH + across :][:height, :width]

    sides = np.empty((len(_ACROSS) + 1, height, width), np.uint8)
    for brighter, (down, across) in zip(sides, _ACROSS, strict=False):
        np.maximum(shifted(down, across), shifted(-down, -across), out=brighter)
    sides[:-1].max(axis=0, out=sides[-1])
    np.minimum(sides, grey, out=sides)
    return np.subtract(grey, sides, out=sides)


def cell_maxima(pixels: NDArray[T], columns: Edges, rows: Edges) -> NDArray[T]:
    """Return the highest value in each cell. The first two axes are the image's."""
    by_row = _band_maxima(pixels, rows)
    return _band_maxima(by_row.swapaxes(0, 1).copy(), columns).swapaxes(0, 1)


def _band_maxima(pixels: NDArray[T], edges: Edges) -> NDArray[T]:
    lines = len(pixels)
    bands = (pixels[int(start * lines) : math.ceil(end * lines)] for start, end in pairwise(edges))
    return np.stack([band.max(axis=0) for band in bands])
