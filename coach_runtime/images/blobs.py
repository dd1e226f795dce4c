"""The area, length and width of one finding, and the piece of it that lies in a region."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from coach_runtime.images.detections import Detections
from coach_runtime.images.masks import Component, Rle, decode_window, mask_area, row_ends

Points = NDArray[np.float64]  # (n, 2): x and y. The first pixel's centre is at 0.5, 0.5.
Contains = Callable[[Points], NDArray[np.bool_]]

_ANGLES = np.radians(np.arange(180))
_DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])
_BOX_CELLS = 256  # Along each side of a box that is cut to a region.
_EXACT_WIDTH = 100  # A mask several times as wide is sampled, as the work grows with the cube.


@dataclass(frozen=True)
class BoxBlob:
    """A finding without a mask. Its length and width are its box's sides."""

    box: tuple[float, ...]
    area: float

    @property
    def size(self) -> float:
        return max(_sides(self.box))

    length = size

    @property
    def width(self) -> float:
        return min(_sides(self.box))

    def within(self, contains: Contains) -> "BoxBlob | None":
        sides = np.array(_sides(self.box))
        counts = np.ceil(sides).clip(1, _BOX_CELLS).astype(int)
        cell = sides / counts
        centres = self.box[:2] + (np.argwhere(np.ones(counts)) + 0.5) * cell
        inside = centres[contains(centres)]
        if len(inside) == len(centres):
            return self
        if not len(inside):
            return None
        box = *(inside.min(axis=0) - cell / 2), *(inside.max(axis=0) + cell / 2)
        return BoxBlob(box, self.area * len(inside) / len(centres))


@dataclass(frozen=True, eq=False)
class MaskBlob:
    """A finding with a mask, which is decoded only if a measure needs it."""

    box: tuple[float, ...]
    area: float
    source: Rle | Component

    @property
    def size(self) -> float:
        """The longer side of its box."""
        return max(_sides(self.box))

    @cached_property
    def length(self) -> float:
        """The greatest distance across it: its maximum Feret diameter."""
        ends = row_ends(self._window.mask)
        return float(np.ptp(ends @ _DIRECTIONS, axis=0).max()) + 1

    @cached_property
    def width(self) -> float:
        """The diameter of the largest circle in it, so that a bent scratch stays thin."""
        whole = self._window.mask
        step = max(int(self.area / max(whole.shape) / _EXACT_WIDTH), 1)
        mask = whole[step // 2 :: step, step // 2 :: step]
        # The circle's centre may lie between pixels. Even places of this grid are pixels.
        twice = np.pad(mask, 1).repeat(2, axis=0).repeat(2, axis=1)
        is_near = twice[:-1, :-1] | twice[1:, :-1] | twice[:-1, 1:] | twice[1:, 1:]
        return step * max(_greatest_distance(~is_near) - 1, 1)

    def within(self, contains: Contains) -> "MaskBlob | None":
        left, top, mask = self._window
        places = np.argwhere(mask)
        inside = places[contains(np.add(places[:, ::-1], (left + 0.5, top + 0.5), dtype=float))]
        if len(inside) == len(places):
            return self
        if not len(inside):
            return None
        corner = inside.min(axis=0)
        piece = np.zeros(inside.max(axis=0) - corner + 1, np.bool_)
        piece[tuple((inside - corner).T)] = True
        window = Component(left + int(corner[1]), top + int(corner[0]), piece)
        return MaskBlob(window.box, len(inside), window)

    @cached_property
    def _window(self) -> Component:
        return self.source if isinstance(self.source, Component) else decode_window(self.source)


Blob = BoxBlob | MaskBlob


def blobs_of(found: Detections, uses_masks: bool = True) -> Iterator[Blob]:
    """Yield each finding's blob. One whose mask is empty goes by its box."""
    for row, box in enumerate(map(tuple, found.boxes.tolist())):
        area = mask_area(found.mask_rles[row]) if found.mask_rles and uses_masks else 0
        if area and found.mask_rles:
            yield MaskBlob(box, area, found.mask_rles[row])
        else:
            yield BoxBlob(box, math.prod(_sides(box)))


def _sides(box: tuple[float, ...]) -> tuple[float, float]:
    return box[2] - box[0], box[3] - box[1]


def _greatest_distance(is_target: NDArray[np.bool_]) -> float:
    """Return the greatest distance from any place to its nearest target."""
    far = np.float32(sum(is_target.shape))
    rows = np.arange(len(is_target), dtype=np.float32)[:, None]
    above = rows - np.maximum.accumulate(np.where(is_target, rows, -far))
    below = np.minimum.accumulate(np.where(is_target, rows, 2 * far)[::-1])[::-1] - rows
    down = np.square(np.minimum(above, below))
    squares = down.copy()
    shift = 1
    while shift < squares.shape[1] and shift**2 < squares.max():
        np.minimum(squares[:, shift:], down[:, :-shift] + shift**2, out=squares[:, shift:])
        np.minimum(squares[:, :-shift], down[:, shift:] + shift**2, out=squares[:, :-shift])
        shift += 1
    return math.sqrt(squares.max())
