"""Measures the scale on a photo of a disc or a square of known size."""

import math

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from coach_runtime.images.masks import Component, components, row_ends

_MIN_PIXELS = 40  # Across. Fewer give no scale within a percent.
_TOLERANCE = 0.03
_DISC = math.pi / 4  # Its share of the square around it.


def target_pixels(photo: Image.Image) -> float:
    """Return the diameter or the side of the largest thing that stands out from the background.

    Raise ValueError unless that is a whole disc or square, seen straight on.
    """
    grey = np.asarray(photo.convert("L").filter(ImageFilter.MedianFilter(3)))
    is_bright = grey > _between_both(grey)
    border = np.concatenate([is_bright[[0, -1]].ravel(), is_bright[:, [0, -1]].ravel()])
    found = components(is_bright != (border.mean() > 0.5))
    largest = max(found, key=lambda one: one.mask.sum(), default=None)
    if largest is None or min(largest.mask.shape) < _MIN_PIXELS:
        raise ValueError(f"nothing of {_MIN_PIXELS} pixels or more stands out")
    left, top, right, bottom = largest.box
    if not (left and top and right < photo.width and bottom < photo.height):
        raise ValueError("what stands out touches the edge")
    area, outline = _filled(largest)
    corners = shapely.get_coordinates(shapely.oriented_envelope(outline))
    short, long = sorted(np.linalg.norm(np.diff(corners[:3], axis=0), axis=1) + 0.5)
    slack = _TOLERANCE + 1 / short
    shares = (share for share in (_DISC, 1) if abs(area / (short * long * share) - 1) < 2 * slack)
    share = next(shares, None)
    if share is None or long / short - 1 > slack:
        raise ValueError(
            f"what stands out, of {long:.0f} x {short:.0f} pixels, is no disc or square"
        )
    return math.sqrt(area / share)


def _between_both(grey: NDArray[np.uint8]) -> float:
    """Return the level halfway between the dark and the bright pixels, where their edge lies."""
    counts = np.bincount(grey.ravel(), minlength=256) + 1e-9
    levels = np.arange(256)
    level = (int(grey.min()) + int(grey.max())) / 2
    for _ in range(20):
        cut = min(int(level) + 1, 255)
        means = (np.average(levels[s], weights=counts[s]) for s in (slice(cut), slice(cut, None)))
        level = float(sum(means)) / 2
    return level


def _filled(thing: Component) -> tuple[float, shapely.Geometry]:
    """Return its area with any holes or print, and the ends of its rows."""
    ends = row_ends(thing.mask)
    firsts, lasts = np.split(ends[:, 0], 2)
    return float((lasts - firsts + 1).sum()), shapely.MultiPoint(ends)
