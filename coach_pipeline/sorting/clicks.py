"""Clicks on a photo, and the outline that a heat map gives for them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from coach_runtime.images.drawing import enlarged
from coach_runtime.images.masks import Rle, components, encode_mask
from coach_runtime.verdicts.frames import Floats

_REACH = 2  # Cells.
_LEVEL = 0.6  # Of the way from the usual heat to the first click's.


class Click(NamedTuple):
    x: int  # In pixels of the upright photo.
    y: int
    is_defect: bool = True  # If not, the outline must leave that place out.


def hottest(heat: Floats, size_wh: tuple[int, int]) -> Click:
    """Return the middle of the hot place that has the hottest cell."""
    # That cell itself mostly lies beside the defect, which changes its neighbours' features too.
    row, column = np.unravel_index(heat.argmax(), heat.shape)
    rows, columns = np.indices(heat.shape)
    is_near = (abs(rows - row) <= _REACH) & (abs(columns - column) <= _REACH)
    row, column = np.unravel_index(np.where(is_near, _smoothed(heat), -1).argmax(), heat.shape)
    x, y = (np.array([column, row]) + 0.5) * size_wh / heat.shape[::-1]
    return Click(int(x), int(y))


def hot_box(heat: Floats, size_wh: tuple[int, int]) -> list[float]:
    """Return the box around the hottest place, in the photo's pixels."""
    peak = hottest(heat, heat.shape[::-1])
    (region,) = components(_hot_around(_smoothed(heat), [peak]))
    scale = np.tile(np.divide(size_wh, heat.shape[::-1]), 2)
    return list((scale * region.box).tolist())


def heat_outline(heat: Floats, size_wh: tuple[int, int], clicks: Sequence[Click] = ()) -> Rle:
    """Outline the hot place at the first click, or the hottest. Further clicks move its level."""
    clicks = clicks or [hottest(heat, size_wh)]
    return encode_mask(_hot_around(enlarged(_smoothed(heat), size_wh), clicks))


def pieces_at(mask: NDArray[np.bool_], clicks: Sequence[Click]) -> NDArray[np.bool_]:
    """Keep the pieces that hold a click on the defect, or else the largest."""
    pieces = list(components(mask))
    places = [(one.x, one.y) for one in clicks if one.is_defect]
    clicked = [
        piece
        for piece in pieces
        for x, y in places
        if piece.left <= x < piece.box[2]
        and piece.top <= y < piece.box[3]
        and piece.mask[y - piece.top, x - piece.left]
    ]
    kept = np.zeros_like(mask)
    for piece in clicked or sorted(pieces, key=lambda piece: piece.mask.sum())[-1:]:
        left, top, right, bottom = piece.box
        kept[top:bottom, left:right] |= piece.mask
    return kept


def _smoothed(heat: Floats) -> Floats:
    padded = np.pad(heat, 1, mode="edge")
    by_row = padded[:-2] + 1.5 * padded[1:-1] + padded[2:]
    return (by_row[:, :-2] + 1.5 * by_row[:, 1:-1] + by_row[:, 2:]) / 3.5**2


def _hot_around(heat: Floats, clicks: Sequence[Click]) -> NDArray[np.bool_]:
    first = heat[clicks[0].y, clicks[0].x]
    usual = min(np.median(heat), first)
    level = usual + _LEVEL * (first - usual)
    for click in clicks[1:]:
        there = heat[click.y, click.x]
        level = min(level, there) if click.is_defect else max(level, np.nextafter(there, np.inf))
    return pieces_at(heat >= min(level, first), clicks)
