"""Conversions between binary masks and COCO's run-length encoding."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from coach_pipeline.vision.labels import Rle

# pycocotools 2.0.11 sets this off in NumPy 2 on every decode.
warnings.filterwarnings("ignore", "__array__ implementation", module="pycocotools")


def as_json(rle: Rle) -> Rle:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}


def encode_mask(mask: NDArray[np.bool_]) -> Rle:
    return as_json(coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8)))


def decode_mask(rle: Rle) -> NDArray[np.bool_]:
    return np.asarray(coco_mask.decode(rle), dtype=np.bool_)


def mask_area(rle: Rle) -> int:
    return int(coco_mask.area(rle))


def resize_bilinear(values: NDArray[Any], height: int, width: int) -> NDArray[np.float32]:
    """Sample at pixel centres with no antialiasing, as SAM 3's own post-processing does."""
    for axis, size in ((1, width), (0, height)):
        length = values.shape[axis]
        centres = np.clip((np.arange(size) + 0.5) * length / size - 0.5, 0, length - 1)
        before = centres.astype(np.intp)
        after = np.minimum(before + 1, length - 1)
        weight = np.expand_dims(centres - before, 1 - axis).astype(np.float32)
        values = values.take(before, axis) * (1 - weight) + values.take(after, axis) * weight
    return values
