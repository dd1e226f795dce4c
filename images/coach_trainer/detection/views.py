"""Training examples: an image's tiles, and a few fixed views of each.

The views are fixed so that frozen layers see each only once.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as coco_mask
from torch import Tensor
from torch.nn import functional

from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.contract.recipes.detector import DetectorParams
from coach_runtime.images.masks import decode_mask
from coach_runtime.images.tiling import Tile, Tiling, tiles_of
from coach_trainer.detection.boxes import area

MIN_CROP = 0.8  # Of each side.
MIN_VISIBLE = 0.3  # An object with less of its box inside a crop is not asked for.
_MIN_FRACTION = 0.3  # A piece is labelled if it is this much of its object,
_MIN_LENGTH = 0.1  # or this much of the tile's side.
_EMPTY_PER_LABELLED = 0.5  # Most tiles show nothing, and would take most of the time.


@dataclass(frozen=True)
class Target:
    """The objects in one view."""

    labels: Tensor  # (n,)
    boxes: Tensor  # (n, 4)
    masks: list[Tensor | None]  # Each (size, size): the share of each cell that the object covers.

    def to(self, device: torch.device) -> "Target":
        masks = [None if mask is None else mask.to(device) for mask in self.masks]
        return Target(self.labels.to(device), self.boxes.to(device), masks)


@dataclass(frozen=True)
class View:
    crop_xyxy: Tile
    mirrored: bool = False
    upside_down: bool = False

    def of_image(self, image: Image.Image) -> Image.Image:
        image = image.crop(self.crop_xyxy)
        if self.mirrored:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.upside_down:
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image

    def target(self, sample: Sample, mask_size: int | None) -> Target:
        # By class and box, so that one labelled twice is asked for once.
        unique = {(a.label, a.box_xywh): a for a in sample.annotations if not a.crowd}
        objects = list(unique.values())
        whole = torch.tensor([o.box_xywh for o in objects], dtype=torch.float32).reshape(-1, 4)
        whole[:, 2:] += whole[:, :2]
        whole = whole.clamp(min=0).minimum(torch.tensor([sample.width, sample.height] * 2))
        left, top, right, bottom = self.crop_xyxy
        origin, size = torch.tensor([[left, top] * 2, [right - left, bottom - top] * 2])
        whole = (whole - origin) / size
        boxes = whole.clamp(0, 1)
        visible = area(boxes) > MIN_VISIBLE * area(whole)  # False for a box with no size, too.
        if self.mirrored:
            boxes[:, [0, 2]] = 1 - boxes[:, [2, 0]]
        if self.upside_down:
            boxes[:, [1, 3]] = 1 - boxes[:, [3, 1]]
        kept = [o for o, keep in zip(objects, visible.tolist(), strict=True) if keep]
        return Target(
            labels=torch.tensor([o.label for o in kept], dtype=torch.long),
            boxes=boxes[visible],
            masks=[
                self._of_mask(Image.fromarray(decode_mask(o.mask)), mask_size)
                if mask_size and o.mask
                else None
                for o in kept
            ],
        )

    def _of_mask(self, mask: Image.Image, size: int) -> Tensor:
        pixels = torch.from_numpy(np.array(self.of_image(mask), dtype=np.float32))
        return functional.interpolate(
            pixels[None, None], (size, size), mode="bilinear", antialias=True
        )[0, 0]


def training_view(sample: Sample, tile: Tile, index: int, params: DetectorParams) -> View:
    """Return the tile itself for index 0. The rest follow from the content, as caches need."""
    if index == 0:
        return View(tile)
    random = np.random.default_rng([int(sample.sha256[:16], 16), index, *filter(None, tile[:2])])
    full = np.subtract(tile[2:], tile[:2])
    size = np.ceil(full * random.uniform(MIN_CROP, 1, size=2)).astype(int)
    left, top = (tile[:2] + random.integers(0, full - size, endpoint=True)).tolist()
    return View(
        (left, top, left + int(size[0]), top + int(size[1])),
        mirrored=bool(params.horizontal_flips and index & 1),
        upside_down=bool(params.vertical_flips and index & 2),
    )


@dataclass(frozen=True)
class Example:
    sample: Sample  # With only the tile's labels, still in the whole image's pixels.
    tile: Tile


def examples_of(sample: Sample, tiling: Tiling | None) -> list[Example]:
    """Return every tile with a label, and a few without, chosen by content as caches need."""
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
