"""Conversions between binary masks and COCO's run-length encoding."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Rle = dict[str, Any]  # COCO's compressed form: {"size": [height, width], "counts": text}.

# Each run is written as its difference from the run two before, in characters of five bits, lowest
# first. A sixth bit says that another follows. An exported model has no pycocotools to do this.
_BITS, _DIGIT, _SIGN, _MORE, _ZERO = 5, 0x1F, 0x10, 0x20, ord("0")


def encode_mask(mask: NDArray[np.bool_]) -> Rle:
    pixels = np.asarray(mask, np.bool_).ravel(order="F")
    edges = np.flatnonzero(np.diff(pixels, prepend=False))
    values = np.diff(edges, prepend=0, append=len(pixels))
    values[3:] = values[3:] - values[1:-2]
    shifted = values[:, None] >> (_BITS * np.arange(7))
    has_more = shifted >> _BITS != np.where(shifted & _SIGN, -1, 0)
    is_used = np.column_stack([np.ones(len(values), np.bool_), has_more[:, :-1]])
    characters = _ZERO + (shifted & _DIGIT) + _MORE * has_more
    counts = characters[is_used].astype(np.uint8).tobytes().decode()
    return {"size": list(mask.shape), "counts": counts}


def _runs(rle: Rle) -> NDArray[np.int64]:
    """Lengths of background and object by turns, down the columns."""
    codes = np.frombuffer(rle["counts"].encode(), np.uint8).astype(np.int64) - _ZERO
    ends = np.flatnonzero(codes & _MORE == 0)
    starts = np.append(0, ends[:-1] + 1)
    digits = codes & _DIGIT
    digits[ends] -= 2 * (digits[ends] & _SIGN)
    places = np.arange(len(codes)) - np.repeat(starts, ends - starts + 1)
    runs: NDArray[np.int64] = np.add.reduceat(digits << (_BITS * places), starts)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def decode_mask(rle: Rle) -> NDArray[np.bool_]:
    runs = _runs(rle)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(rle["size"], order="F")


def mask_area(rle: Rle) -> int:
    return int(_runs(rle)[1::2].sum())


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
