"""Binary masks: COCO's run-length encoding, connected components and resizing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Rle = dict[str, Any]  # COCO's compressed form: {"size": [height, width], "counts": text}.

# Each run is written as its difference from the run two before, in characters of five bits, lowest
# first. A sixth bit says that another follows. An exported model has no pycocotools to do this.
_BITS = 5
_DIGIT = 0x1F
_SIGN = 0x10
_MORE = 0x20
_ZERO = ord("0")


class Component(NamedTuple):
    left: int
    top: int
    mask: NDArray[np.bool_]  # Within its box.

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.mask.shape
        return self.left, self.top, self.left + width, self.top + height

    def overlap(self, other: "Component") -> int:
        """Count the pixels that both cover."""
        left = max(self.left, other.left)
        top = max(self.top, other.top)
        right, bottom = map(min, self.box[2:], other.box[2:])
        if right <= left or bottom <= top:
            return 0
        ours, theirs = (
            one.mask[top - one.top : bottom - one.top, left - one.left : right - one.left]
            for one in (self, other)
        )
        return int(np.count_nonzero(ours & theirs))


def encode_mask(mask: NDArray[np.bool_]) -> Rle:
    return encode_window(mask, (0, 0), (mask.shape[1], mask.shape[0]))


def encode_window(
    mask: NDArray[np.bool_], corner_xy: tuple[int, int], size_wh: tuple[int, int]
) -> Rle:
    """Encode an image's mask that is empty outside this window, at the window's cost alone."""
    left, top = corner_xy
    width, height = size_wh
    changes = np.diff(np.asarray(mask, np.bool_).T, prepend=False, append=False)
    columns, rows = np.divmod(np.flatnonzero(changes), changes.shape[1])
    # A run that leaves one column at its foot and enters the next at its head is one run.
    edges, counts = np.unique((columns + left) * height + rows + top, return_counts=True)
    edges = edges[(counts == 1) & (edges < width * height)]
    values = np.diff(edges, prepend=0, append=width * height)
    values[3:] = values[3:] - values[1:-2]
    shifted = values[:, None] >> (_BITS * np.arange(7))
    has_more = shifted >> _BITS != np.where(shifted & _SIGN, -1, 0)
    is_used = np.column_stack([np.ones(len(values), np.bool_), has_more[:, :-1]])
    characters = _ZERO + (shifted & _DIGIT) + _MORE * has_more
    text = characters[is_used].astype(np.uint8).tobytes().decode()
    return {"size": [height, width], "counts": text}


def decode_mask(rle: Rle) -> NDArray[np.bool_]:
    return decode_columns(rle, 0, rle["size"][1])


def decode_columns(rle: Rle, left: int, right: int) -> NDArray[np.bool_]:
    height = rle["size"][0]
    runs = np.diff(_runs(rle).cumsum().clip(left * height, right * height), prepend=left * height)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape((height, right - left), order="F")


def decode_window(rle: Rle) -> Component:
    """Decode a mask that is not empty, within its box."""
    height = rle["size"][0]
    runs = _runs(rle)
    ends = runs.cumsum()[1::2][runs[1::2] > 0]
    starts = ends - runs[1::2][runs[1::2] > 0]
    left = int(starts[0]) // height
    columns = decode_columns(rle, left, (int(ends[-1]) - 1) // height + 1)
    rows = np.flatnonzero(columns.any(axis=1))
    return Component(left, int(rows[0]), columns[rows[0] : rows[-1] + 1])


def mask_area(rle: Rle) -> int:
    return int(_runs(rle)[1::2].sum())


def row_ends(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return x and y of the first pixel of each row that has one, and then of each one's last."""
    rows = np.flatnonzero(mask.any(axis=1))
    firsts = mask[rows].argmax(axis=1)
    lasts = mask.shape[1] - 1 - mask[rows, ::-1].argmax(axis=1)
    return np.column_stack([np.append(firsts, lasts), np.tile(rows, 2)])


def components(mask: NDArray[np.bool_]) -> Iterator[Component]:
    """Yield the groups of pixels that touch at a side or a corner, the topmost first."""
    stride = mask.shape[1] + 1
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2]  # Of each row's runs.
    above = zip(
        ends.searchsorted(starts - stride).tolist(),
        starts.searchsorted(ends - stride, side="right").tolist(),
        strict=True,
    )
    parents = list(range(len(starts)))  # Union-find, over the runs.

    def root(run: int) -> int:
        while parents[run] != run:
            parents[run] = parents[parents[run]]
            run = parents[run]
        return run

    for run, touching in enumerate(above):
        for other in range(*touching):
            parents[root(run)] = root(other)
    groups: dict[int, list[int]] = {}
    for run in range(len(starts)):
        groups.setdefault(root(run), []).append(run)
    for runs in groups.values():
        rows, lefts = np.divmod(starts[runs], stride)
        rights = ends[runs] % stride
        top = int(rows[0])
        left = int(lefts.min())
        changes = np.zeros((rows[-1] - top + 1, rights.max() - left + 1), np.bool_)
        changes[rows - top, lefts - left] = changes[rows - top, rights - left] = True
        yield Component(left, top, np.logical_xor.accumulate(changes, axis=1)[:, :-1])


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


def _runs(rle: Rle) -> NDArray[np.int64]:
    """Return the lengths of background and object by turns, down the columns."""
    codes = np.frombuffer(rle["counts"].encode(), np.uint8).astype(np.int64) - _ZERO
    ends = np.flatnonzero(codes & _MORE == 0)
    starts = np.append(0, ends[:-1] + 1)
    digits = codes & _DIGIT
    digits[ends] -= 2 * (digits[ends] & _SIGN)
    places = np.arange(len(codes)) - np.repeat(starts, ends - starts + 1)
    runs: NDArray[np.int64] = np.add.reduceat(digits << (_BITS * places), starts)
    runs[1::2] = runs[1::2].cumsum()
    runs[2::2] = runs[2::2].cumsum()
    return runs
