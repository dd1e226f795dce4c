"""Masks in a table, as Kaggle writes them: each run's first pixel, from 1, and its length."""

import io
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from coach_pipeline.datasets.formats.mask_pixels import Pixels
from coach_pipeline.datasets.formats.parts import Row
from coach_pipeline.datasets.formats.shapes import MAX_PIXELS
from coach_pipeline.datasets.index.tree import Tree, read_plain_file

_SAMPLES = 50


class RunLengthReader:
    def __init__(self, tree: Tree, rows: Sequence[Row]) -> None:
        self._tree = tree
        marked = [row for row in rows if row.runs]
        votes = map(self._vote_for_rows, marked[:: len(marked) // _SAMPLES + 1])
        self._is_by_rows = sum(votes) > 0

    def read(self, row: Row) -> Pixels | None:
        """Return the row's mask, or None if it marks nothing or has been reported."""
        size = self._size_of(row.image) if row.runs else None
        if not size:
            return None
        try:
            return decode_runs(row.runs or "", size, self._is_by_rows)
        except ValueError as error:
            message = f"The run-length mask of {row.image} {error}. Fix that row."
            self._tree.error("bad-table", row.origin, message)
            return None

    def _vote_for_rows(self, row: Row) -> int:
        """Compare the orders. The runs of a region start about one row, or column, apart."""
        size = self._size_of(row.image)
        with suppress(ValueError):
            steps = np.diff(_pairs(row.runs or "")[:, 0])
            if size and len(steps):
                to_rows, to_columns = (np.median(abs(steps - side)) for side in size)
                return int(np.sign(to_columns - to_rows))
        return 0

    def _size_of(self, image: str) -> tuple[int, int] | None:
        """Return its upright size. An image that has none is reported when it is decoded."""
        with suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            with Image.open(io.BytesIO(read_plain_file(self._tree.root / image))) as opened:
                width, height = opened.size
                is_turned = opened.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            return (height, width) if is_turned else (width, height)
        return None


def decode_runs(text: str, size_wh: tuple[int, int], is_by_rows: bool = False) -> Pixels:
    """Return the mask, whose pixels are counted down each column, or raise ValueError."""
    width, height = size_wh
    starts, lengths = _pairs(text).T
    starts = starts - (starts.min() > 0)  # Some count from 0.
    if (starts + lengths).max() > width * height:
        raise ValueError(f"runs past the image's {width} x {height} pixels")
    changes = np.zeros(width * height + 1, np.int32)
    np.add.at(changes, starts, 1)
    np.add.at(changes, starts + lengths, -1)
    marked = changes[:-1].cumsum(dtype=np.int32) > 0
    return marked.reshape((height, width), order="C" if is_by_rows else "F")


def _pairs(text: str) -> NDArray[np.int64]:
    numbers = text.strip("[] ").replace(",", " ").split()
    if not numbers or len(numbers) % 2 or not all(n.isascii() and n.isdecimal() for n in numbers):
        raise ValueError("is not pairs of a first pixel and a length")
    return np.array([min(int(n[:12]), MAX_PIXELS) for n in numbers]).reshape(-1, 2)
