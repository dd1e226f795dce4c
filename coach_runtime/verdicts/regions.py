"""The shapes of the regions that rules apply in, in pixels of the image or of its reference."""

import io
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.errors import require_number
from coach_runtime.images.blobs import Points
from coach_runtime.verdicts.limits import MAX_NUMBER

SHAPES = ("box", "polygon", "ring", "mask")
MAX_CORNERS = 500
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Box:
    bounds: tuple[float, ...]  # Left, top, right, bottom.

    def contains(self, points: Points) -> Flags:
        return np.asarray(((points >= self.bounds[:2]) & (points < self.bounds[2:])).all(axis=1))


@dataclass(frozen=True, eq=False)
class Polygon:
    corners: Points

    @property
    def bounds(self) -> tuple[float, ...]:
        return *self.corners.min(axis=0), *self.corners.max(axis=0)

    def contains(self, points: Points) -> Flags:
        """Count the edges that a ray to the right crosses."""
        x, y = points.T
        is_inside = np.zeros(len(points), np.bool_)
        for (x1, y1), (x2, y2) in zip(self.corners, np.roll(self.corners, 1, axis=0), strict=True):
            if y1 != y2:
                is_inside ^= ((y1 > y) != (y2 > y)) & (x < x1 + (y - y1) * (x2 - x1) / (y2 - y1))
        return is_inside


@dataclass(frozen=True)
class Ring:
    x: float
    y: float
    inner: float  # A radius. With 0, it is a disc.
    outer: float

    @property
    def bounds(self) -> tuple[float, ...]:
        return self.x - self.outer, self.y - self.outer, self.x + self.outer, self.y + self.outer

    def contains(self, points: Points) -> Flags:
        radii = np.linalg.norm(points - (self.x, self.y), axis=1)
        return np.asarray((radii >= self.inner) & (radii <= self.outer))


@dataclass(frozen=True, eq=False)
class Mask:
    painted: Flags  # (height, width)

    @cached_property
    def bounds(self) -> tuple[float, ...]:
        return Image.fromarray(self.painted).getbbox() or (0, 0, 0, 0)

    def contains(self, points: Points) -> Flags:
        is_inside = Box((0, 0, *self.painted.shape[::-1])).contains(points)
        x, y = points[is_inside].astype(np.intp).T
        is_inside[is_inside] = self.painted[y, x]
        return is_inside


Shape = Box | Polygon | Ring | Mask


def parse_shape(given: Any, images: Mapping[str, str]) -> Shape:
    """Read a box's four numbers, or one of SHAPES. A mask is a key of `images`."""
    fields = given if isinstance(given, Mapping) else {"box": given}
    kinds = [kind for kind in SHAPES if kind in fields]
    if len(kinds) != 1:
        raise ValueError(f"give a region one of {', '.join(SHAPES)}")
    (kind,) = kinds
    if kind == "mask":
        return Mask(np.asarray(decode_image(images[fields[kind]]).convert("1")))
    for number in np.ravel(np.array(fields[kind], object)):
        require_number("a number in a region", number, 0.0, MAX_NUMBER)
    if kind == "box":
        require_box(fields[kind])
        return Box(tuple(fields[kind]))
    return _polygon(fields[kind]) if kind == "polygon" else _ring(fields[kind])


def require_box(corners: Sequence[float]) -> None:
    if not (len(corners) == 4 and 0 <= corners[0] < corners[2] and 0 <= corners[1] < corners[3]):
        raise ValueError("give the region as left, top, right and bottom, in pixels")
    _require_pixels(max(corners))


def encode_image(image: Image.Image) -> str:
    """Return a mask or a thumbnail as text, for the manifest."""
    file = io.BytesIO()
    image.save(file, "PNG")
    return b64encode(file.getvalue()).decode()


def decode_image(text: str) -> Image.Image:
    try:
        return Image.open(io.BytesIO(b64decode(text)), formats=["PNG"]).copy()
    except OSError as error:
        raise ValueError(f"an image of the rules does not decode: {error}") from error


def _polygon(given: Any) -> Polygon:
    corners = np.array(given, float)
    if corners.ndim != 2 or corners.shape[1] != 2 or not 3 <= len(corners) <= MAX_CORNERS:
        raise ValueError(f"give a polygon from 3 to {MAX_CORNERS} corners, each as [x, y]")
    _require_pixels(corners.max())
    return Polygon(corners)


def _ring(given: Sequence[float]) -> Ring:
    if len(given) != 4 or given[2] >= given[3]:
        raise ValueError("give a ring as its centre's x and y, and its inner and outer radius")
    _require_pixels(max(given))
    return Ring(*given)


def _require_pixels(greatest: float) -> None:
    if greatest <= 1:
        raise ValueError("give the region in pixels, not as shares of the image")
