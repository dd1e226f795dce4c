"""Maps with one value for each cell of an even grid over an image."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

CellMap = NDArray[np.float32]  # (rows, columns)
_REACH = 2  # An object changes the features of cells so far outside its box.


def without_boxes(
    values: CellMap, boxes: Iterable[Sequence[float]], size_wh: tuple[int, int]
) -> CellMap:
    """Return a copy that is 0 in and around each box."""
    cleared = values.copy()
    for box in boxes:
        cleared[_cells_under(box, values.shape, size_wh, _REACH)] = 0
    return cleared


def join_maps(
    maps: Sequence[CellMap], tiles: Sequence[Sequence[int]], size_wh: tuple[int, int]
) -> CellMap:
    """Return the whole image's map from those of its tiles, with the highest where they overlap."""
    left, top, right, bottom = tiles[0]
    rows, columns = maps[0].shape
    per_pixel = np.array([rows / (bottom - top), columns / (right - left)])
    joined = np.zeros((per_pixel * size_wh[::-1]).round().astype(int), np.float32)
    for one, (left, top, *_) in zip(maps, tiles, strict=True):
        last = np.subtract(joined.shape, one.shape)
        row, column = np.minimum((per_pixel * (top, left)).round().astype(int), last)
        window = joined[row : row + rows, column : column + columns]
        np.maximum(window, one, out=window)
    return joined


def _cells_under(
    box: Sequence[float], shape: Sequence[int], size_wh: tuple[int, int], margin: int = 0
) -> tuple[slice, slice]:
    corners = np.reshape(box, (2, 2)) * shape[::-1] / size_wh
    left, top = (np.floor(corners[0]).astype(int) - margin).clip(min=0)
    right, bottom = (np.ceil(corners[1]).astype(int) + margin).clip(min=0)
    return slice(top, bottom), slice(left, right)
