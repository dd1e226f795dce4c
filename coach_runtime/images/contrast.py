"""Local contrast, which shows a spot that shrinking the image would blur away."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

CHANNELS = 12  # Two scales, brighter and darker, in each of red, green and blue.
_MIN_SHRINK = 2  # It halves a sensor's noise.
_MAX_PIXELS = 1_600_000  # At the finer scale.
_NEXT_SCALE = 3
_SURROUND = 4
T = TypeVar("T", bound=np.generic)
Edges = Sequence[float]  # Between the cells along one side, from 0 to 1.


def local_contrast(image: Image.Image, columns: Edges, rows: Edges) -> NDArray[np.uint8]:
    """Return (rows, columns, CHANNELS): the most that a spot in each cell stands out."""
    shrink = math.ceil(math.sqrt(image.width * image.height / _MAX_PIXELS))
    fine = image.reduce(max(shrink, _MIN_SHRINK))
    channels = []
    for scaled in (fine, fine.reduce(_NEXT_SCALE)):
        surround = scaled.reduce(_SURROUND).resize(scaled.size, Image.Resampling.BILINEAR)
        difference = np.asarray(scaled, np.int16) - np.asarray(surround)
        channels += [cell_maxima(signed, columns, rows) for signed in (difference, -difference)]
    return np.asarray(np.concatenate(channels, axis=2).clip(0, 255), np.uint8)


def cell_maxima(pixels: NDArray[T], columns: Edges, rows: Edges) -> NDArray[T]:
    """Return the highest value in each cell. The first two axes are the image's."""
    by_row = _band_maxima(pixels, rows)
    return _band_maxima(by_row.swapaxes(0, 1).copy(), columns).swapaxes(0, 1)


def _band_maxima(pixels: NDArray[T], edges: Edges) -> NDArray[T]:
    lines = len(pixels)
    bands = (pixels[int(start * lines) : math.ceil(end * lines)] for start, end in pairwise(edges))
    return np.stack([band.max(axis=0) for band in bands])
