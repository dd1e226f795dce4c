"""Cuts a large image into overlapping tiles, and joins what is found in them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from coach_runtime.errors import require_number
from coach_runtime.images.cell_maps import join_maps
from coach_runtime.images.detections import Detections
from coach_runtime.images.masks import Rle, decode_mask, encode_mask

Tile = tuple[int, int, int, int]  # Left, top, right and bottom, in the image's pixels.

# A piece joins an object, and may enlarge it, only with this share of the object's confidence.
MIN_FRACTION = 0.5
_EDGE = 0.03  # A box within this share of a tile's side from a seam may have been cut by it.
_SAME_OBJECT = 0.5  # IoU.
_WITHIN = 0.7  # A box with this share of its area inside another adds nothing to it.


@dataclass(frozen=True)
class Tiling:
    size: int
    overlap: float

    def __post_init__(self) -> None:
        require_number("tiling's size", self.size, 64, 2**31)
        require_number("tiling's overlap", self.overlap, 0.0, 0.5)


def tiles_of(size_wh: tuple[int, int], tiling: Tiling | None) -> list[Tile]:
    """Return evenly spread tiles, row by row. With no tiling, the image is the one tile."""
    if tiling is None:
        return [(0, 0, *size_wh)]
    columns, rows = (_spans(length, tiling) for length in size_wh)
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def join_tiles(
    found: Sequence[Detections],
    tiles: Sequence[Tile],
    size_wh: tuple[int, int],
    limit: int,
    thresholds: Mapping[str, float] | None = None,
) -> Detections:
    """Return one detection for each object, with the highest confidence of its pieces."""
    if len(tiles) == 1:
        return found[0]
    pieces = _Pieces(found, tiles, size_wh)
    boxes = pieces.boxes
    labels = pieces.labels
    ids = [id_ for one in found for id_ in one.category_ids]
    rles = [rle for one in found for rle in one.mask_rles or ()]

    floors = np.array([(thresholds or {}).get(label, 0) for label in labels.tolist()], np.float32)
    objects = list(islice(pieces.objects(pieces.scores >= floors), min(limit, len(ids))))
    firsts = [rows[0] for rows in objects]
    hulls = [[*boxes[rows, :2].min(axis=0), *boxes[rows, 2:].max(axis=0)] for rows in objects]
    embeddings = [one.embedding for one in found if one.embedding is not None]
    maps = [one.unknown_map for one in found if one.unknown_map is not None]
    masks = None
    if found[0].mask_rles is not None:
        placed = ([(rles[row], tiles[pieces.owners[row]]) for row in rows] for rows in objects)
        masks = tuple(_paste(parts, size_wh) for parts in placed)
    return Detections(
        boxes=np.array(hulls, np.float32).reshape(-1, 4),
        scores=pieces.scores[firsts],
        labels=labels[firsts],
        category_ids=tuple(ids[row] for row in firsts),
        image_size_wh=size_wh,
        mask_rles=masks,
        embedding=np.mean(embeddings, axis=0) if embeddings else None,
        unknown_map=join_maps(maps, tiles, size_wh) if maps else None,
    )


class _Pieces:
    """The detections of all the tiles, in the image's pixels."""

    def __init__(
        self, found: Sequence[Detections], tiles: Sequence[Tile], size_wh: tuple[int, int]
    ) -> None:
        self.owners = np.repeat(np.arange(len(tiles)), [len(one) for one in found])  # Their tiles.
        self._frames = frames = np.array(tiles, np.float32)[self.owners]
        self.boxes = np.concatenate([one.boxes for one in found]) + frames[:, [0, 1, 0, 1]]
        self.scores = np.concatenate([one.scores for one in found])
        self.labels = np.concatenate([one.labels for one in found])
        self._classes = np.unique(self.labels, return_inverse=True)[1]  # Quicker to compare.
        sides = np.tile(frames[:, 2:] - frames[:, :2], 2)
        is_seam = frames != np.array([0, 0, *size_wh])
        self._is_cut = (is_seam & (abs(self.boxes - frames) < _EDGE * sides)).any(axis=1)

    def objects(self, may_lead: NDArray[np.bool_]) -> Iterator[list[int]]:
        """Yield the rows that make up each object's outline, by falling score."""
        free = np.ones(len(self.scores), np.bool_)
        for first in np.argsort(-self.scores, kind="stable").tolist():
            if free[first] and may_lead[first]:
                yield self._gather(first, free)

    def _gather(self, first: int, free: NDArray[np.bool_]) -> list[int]:
        free[first] = False
        rows = [first]
        tiles = {self.owners[first]}
        for row in rows:  # It grows, since a long scratch crosses several seams.
            alike = np.flatnonzero(free & (self._classes == self._classes[first]))
            agreement = self._agreement(row, alike)
            order = np.argsort(-agreement * self.scores[alike], kind="stable")
            for twin in alike[order[agreement[order] > 0]].tolist():
                if self.owners[twin] in tiles:
                    continue  # Within a tile, the model itself tells objects apart.
                box = self.boxes[row]
                other = self.boxes[twin]
                adds_nothing = _area(_intersect(box, other)) >= _WITHIN * _area(other)
                is_whole = not self._is_cut[row] and (adds_nothing or not self._is_cut[twin])
                is_sure = self.scores[twin] >= MIN_FRACTION * self.scores[first]
                if is_sure or is_whole or adds_nothing:
                    free[twin] = False
                    tiles.add(self.owners[twin])
                if is_sure and not is_whole:
                    rows.append(twin)
        return rows

    def _agreement(self, row: int, others: NDArray[np.intp]) -> NDArray[np.float32]:
        """Return how well each box matches this one where both tiles see: 0 for another object."""
        box = self.boxes[row]
        boxes = self.boxes[others]
        frame = self._frames[row]
        shared = _intersect(frame, self._frames[others])
        both = _area(_intersect(box, boxes))
        smaller = np.minimum(_area(_intersect(box, shared)), _area(_intersect(boxes, shared)))
        is_cut = self._is_cut[row] | self._is_cut[others]
        whole = np.where(is_cut, smaller, _area(box) + _area(boxes) - both)
        # The pieces of a slanting line agree only as much as their tiles overlap.
        least = _SAME_OBJECT * np.where(is_cut, _area(shared) / _area(frame), 1)
        agreement = both / np.maximum(whole, 1e-6)
        return np.where(agreement > least, agreement, 0)


def _spans(length: int, tiling: Tiling) -> list[tuple[int, int]]:
    side = min(tiling.size, length)
    count = 1 + math.ceil((length - side) / (side * (1 - tiling.overlap)))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    return [(start, start + side) for start in starts]


def _intersect(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    low = np.maximum(first, second)[..., :2]
    high = np.minimum(first, second)[..., 2:]
    return np.concatenate([low, high], axis=-1)


def _area(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(axis=-1))


def _paste(pieces: Sequence[tuple[Rle, Tile]], size_wh: tuple[int, int]) -> Rle:
    canvas = np.zeros(size_wh[::-1], np.bool_, order="F")
    for rle, (left, top, right, bottom) in pieces:
        canvas[top:bottom, left:right] |= decode_mask(rle)
    return encode_mask(canvas)
