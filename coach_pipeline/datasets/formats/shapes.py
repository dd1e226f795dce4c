"""The shapes that labelme and CVAT draw, as objects."""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.datasets.formats.parts import Label
from coach_pipeline.datasets.index.tree import Tree
from coach_runtime.images.masks import encode_window

_ELLIPSE_POINTS = 48
MAX_PIXELS = 179_000_000  # No image that can be read has more.


def ellipse(x: float, y: float, across: float, down: float, degrees: float = 0) -> list[float]:
    """As a polygon, from its centre and its radii."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    points = (across * np.cos(angles) + 1j * down * np.sin(angles)) * np.exp(
        1j * np.radians(degrees)
    )
    return list(np.column_stack([points.real + x, points.imag + y]).round(3).ravel().tolist())


def mask_label(
    category: int, mask: NDArray[np.bool_], left: int, top: int, size_wh: Sequence[int | None]
) -> Label:
    """From the part of the image that it covers. Raises ValueError."""
    width, height = size_wh
    if not (width and height) or width * height > MAX_PIXELS:
        raise ValueError("a mask needs its image's width and height")
    left, top, mask = max(left, 0), max(top, 0), mask[max(-top, 0) :, max(-left, 0) :]
    if not (mask := mask[: max(height - top, 0), : max(width - left, 0)]).any():
        return Label(category, (left, top, 0, 0))
    return Label(category, None, encode_window(mask, (left, top), (width, height)))


def grouped(shapes: Sequence[tuple[Hashable, Label]]) -> list[Label]:
    """Polygons of one class and one group are the pieces of one object."""
    labels, firsts = [], dict[Hashable, Label]()
    for group, label in shapes:
        is_piece = group is not None and isinstance(label.outline, list)
        if is_piece and (first := firsts.setdefault((group, label.category), label)) is not label:
            first.outline += label.outline
        else:
            labels.append(label)
    return labels


class UnreadShapes:
    """Points and lines, which enclose nothing."""

    def __init__(self) -> None:
        self._counts, self._first = Counter[str](), ""

    def add(self, kind: str, file: str) -> None:
        self._counts[f"{kind!s:.20}"] += 1
        self._first = self._first or file

    def report(self, tree: Tree, objects: int) -> None:
        if total := self._counts.total():
            kinds = ", ".join(kind for kind, _ in self._counts.most_common(5))
            message = (
                f"{total:,} shape(s) enclose no area ({kinds}), and are left out, as in this file. "
                "Draw those defects as rectangles, polygons or masks."
            )
            (tree.error if total > objects else tree.warn)("unread-shapes", self._first, message)
