"""The examples that a large image gives: its tiles, each with the labels that show in it."""

from dataclasses import dataclass, replace

import numpy as np
from pycocotools import mask as coco_mask

from coach_pipeline.contract.labels import Annotation, Sample
from coach_runtime.images.tiling import Tile, Tiling, tiles_of

_MIN_FRACTION = 0.3  # A piece is labelled if it is this much of its object,
_MIN_LENGTH = 0.1  # or this much of the tile's side.
_EMPTY_PER_LABELLED = 0.5  # Most tiles show nothing, and would take most of the time.


@dataclass(frozen=True)
class Example:
    sample: Sample  # With only the tile's labels, still in the whole image's pixels.
    tile: Tile


def examples_of(sample: Sample, tiling: Tiling | None) -> list[Example]:
    """Every tile with a label and a few without, chosen by content so that caches outlive a run."""
    tiles = tiles_of((sample.width, sample.height), tiling)
    if len(tiles) == 1:
        return [Example(sample, tiles[0])]
    labelled, empty = list[Example](), list[Example]()
    for tile in tiles:
        pieces = tuple(filter(None, (_piece(a, tile, sample) for a in sample.annotations)))
        (labelled if pieces else empty).append(Example(replace(sample, annotations=pieces), tile))
    order = np.random.default_rng(int(sample.sha256[:16], 16)).permutation(len(empty))
    count = max(round(_EMPTY_PER_LABELLED * len(labelled)), 1)
    return labelled + [empty[index] for index in sorted(order[:count])]


def _piece(annotation: Annotation, tile: Tile, sample: Sample) -> Annotation | None:
    x, y, width, height = annotation.box_xywh
    left, top = max(x, tile[0]), max(y, tile[1])
    box = (left, top, min(x + width, tile[2]) - left, min(y + height, tile[3]) - top)
    if min(box[2:]) <= 0:
        return None
    if annotation.mask and box[2] * box[3] < 0.99 * width * height:
        # A slanting scratch's box covers tiles that the scratch never enters.
        (window,) = coco_mask.frPyObjects(np.array([box], float), sample.height, sample.width)
        visible = coco_mask.merge([annotation.mask, window], intersect=True)
        box = tuple(coco_mask.toBbox(visible).tolist())
    is_long = max(box[2] / (tile[2] - tile[0]), box[3] / (tile[3] - tile[1])) >= _MIN_LENGTH
    is_labelled = is_long or box[2] * box[3] >= _MIN_FRACTION * width * height
    return replace(annotation, box_xywh=box) if is_labelled else None
