"""The shapes that labelling tools draw, as boxes, polygons and masks."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from coach_pipeline.datasets.formats.parts import Box, Entry, Label, Part, entries_of
from coach_pipeline.datasets.index.names import is_faulty_name
from coach_pipeline.datasets.index.tree import Tree, folded
from coach_runtime.images.masks import Rle, encode_window

MAX_PIXELS = 179_000_000  # No image that can be read has more.
_ELLIPSE_POINTS = 48
_MAX_OUTLINE = 5_000_000
# Groups of up to seven 5-bit digits, where only the last has no "more follows" bit.
_COMPRESSED_COUNT = re.compile(r"[P-o]{0,6}[0-O]")


def between(left: float, top: float, right: float, bottom: float) -> Box:
    return left, top, right - left, bottom - top


def turned(box: Box, degrees: float) -> Box:
    """Return the box that encloses this one, once it is turned about its centre."""
    if not degrees % 180:
        return box
    left, top, width, height = box
    cos = abs(math.cos(math.radians(degrees)))
    sin = abs(math.sin(math.radians(degrees)))
    across = abs(width) * cos + abs(height) * sin
    down = abs(width) * sin + abs(height) * cos
    corner = left + (width - across) / 2, top + (height - down) / 2
    return round(corner[0], 3), round(corner[1], 3), round(across, 3), round(down, 3)


def ellipse(x: float, y: float, across: float, down: float, degrees: float = 0) -> list[float]:
    """Return a polygon, from a centre and two radii."""
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_POINTS, endpoint=False)
    upright = across * np.cos(angles) + 1j * down * np.sin(angles)
    points = upright * np.exp(1j * np.radians(degrees))
    return list(np.column_stack([points.real + x, points.imag + y]).round(3).ravel().tolist())


def mask_label(
    category: int, mask: NDArray[np.bool_], left: int, top: int, size_wh: Sequence[int | None]
) -> Label:
    """Make a label from a mask of a part of the image, or raise ValueError."""
    width, height = size_wh
    if not (width and height) or width * height > MAX_PIXELS:
        raise ValueError("a mask needs its image's width and height")
    mask = mask[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    corner = max(left, 0), max(top, 0)
    if not mask.any():
        return Label(category, (*corner, 0, 0))
    return Label(category, None, encode_window(mask, corner, (width, height)))


def grouped(shapes: Sequence[tuple[Hashable, Label]]) -> list[Label]:
    """Join the polygons of one class and one group, which are the pieces of one object."""
    labels = []
    firsts = dict[Hashable, Label]()
    for group, label in shapes:
        is_piece = group is not None and isinstance(label.outline, list)
        first = firsts.setdefault((group, label.category), label) if is_piece else label
        if first is label:
            labels.append(label)
        else:
            first.outline += label.outline
    return labels


def report_unread(tree: Tree, unread: Sequence[tuple[str, str]], parts: Sequence[Part]) -> None:
    """Report the points and lines that were left out. `unread` has each one's kind and file."""
    if not unread:
        return
    counts = Counter(kind[:20] for kind, _ in unread)
    kinds = ", ".join(kind for kind, _ in counts.most_common(5))
    message = (
        f"{len(unread):,} shape(s) enclose no area ({kinds}), and are left out, as in this file. "
        "Draw those defects as rectangles, polygons or masks."
    )
    objects = sum(len(entry.labels) for entry in entries_of(parts))
    report = tree.error if len(unread) > objects else tree.warn
    report("unread-shapes", unread[0][1], message)


def leave_out_tagged(tree: Tree, tags: Sequence[tuple[Entry, str]], parts: Sequence[Part]) -> None:
    """Leave out the images that a tag calls faulty and that have no shape, as they are not good."""
    classes = {folded(category.name) for part in parts for category in part.categories}
    faulty = {
        entry.file: entry.origin
        for entry, tag in tags
        if not entry.labels and (folded(tag) in classes or is_faulty_name(tag))
    }
    for part in parts:
        part.entries = [entry for entry in part.entries if entry.file not in faulty]
    if faulty:
        image, origin = min(faulty.items())
        message = (
            f"{len(faulty):,} image(s) such as {image} are flagged or tagged as faulty and have no "
            "shape, so they are left out. Outline their defects."
        )
        tree.warn("unread-shapes", origin, message)
        tree.opened.update(faulty)


def read_mask(segmentation: Any, width: int, height: int) -> Rle:
    """Turn any of COCO's three spellings of a mask into one, or raise ValueError."""
    # pycocotools' C code trusts its input, so both readers check it first.
    read = _from_run_lengths if isinstance(segmentation, dict) else _from_polygons
    try:
        rle = read(segmentation, width, height)
    except (TypeError, KeyError, OverflowError) as error:
        raise ValueError("it is neither a list of polygons nor an RLE") from error
    if not coco_mask.area(rle):
        raise ValueError("it covers no pixel")
    return {"size": [height, width], "counts": rle["counts"].decode("ascii")}


def bounds(segmentation: Any, mask: Rle | None) -> tuple[float, ...]:
    """Return the box of an object that was given none. It is empty if the outline is of no use."""
    with suppress(TypeError, ValueError, KeyError, OverflowError):
        points = np.concatenate(_outlines(segmentation)).reshape(-1, 2)
        if abs(points).max() < 1e9:
            return tuple(np.concatenate([points.min(0), np.ptp(points, axis=0)]).round(3).tolist())
    return tuple(coco_mask.toBbox(mask).tolist()) if mask else (0.0, 0.0, 0.0, 0.0)


def _outlines(polygons: list[Any]) -> list[NDArray[np.float64]]:
    """Flatten one polygon or several, each a flat list or a list of [x, y] pairs."""
    if not isinstance(polygons[0], list | array) or all(len(point) == 2 for point in polygons):
        polygons = [polygons]
    return [np.array(polygon, dtype=float).ravel() for polygon in polygons]


def _from_polygons(polygons: Any, width: int, height: int) -> Any:
    outlines = [outline for outline in _outlines(polygons) if len(outline) >= 6]
    if not outlines:
        raise ValueError("its polygon has fewer than three points")
    # Rasterising takes memory in proportion to the outline's length.
    reach = 3 * max(width, height)
    if any(len(outline) % 2 or not (abs(outline) <= reach).all() for outline in outlines):
        raise ValueError("its polygon is not pairs of x and y in or near the image")
    if sum(map(len, outlines)) * reach > _MAX_OUTLINE:
        steps = (abs(np.diff(outline.reshape(-1, 2), axis=0)).sum() for outline in outlines)
        if sum(steps) > _MAX_OUTLINE:
            raise ValueError("its outline is millions of pixels long")
    return coco_mask.merge(coco_mask.frPyObjects([o.tolist() for o in outlines], height, width))


def _from_run_lengths(rle: Any, width: int, height: int) -> Any:
    counts = _decompress(rle["counts"]) if isinstance(rle["counts"], str) else rle["counts"]
    whole = all(isinstance(count, int) and count >= 0 for count in counts)
    if list(rle["size"]) != [height, width] or not whole or sum(counts) != width * height:
        raise ValueError(f"its RLE does not cover the image's {width} x {height} pixels")
    return coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)


def _decompress(text: str) -> list[int]:
    groups = _COMPRESSED_COUNT.findall(text)
    if sum(map(len, groups)) != len(text):
        raise ValueError("its RLE text is damaged")
    counts: list[int] = []
    for group in groups:
        bits = 5 * len(group)
        count = sum(((ord(digit) - 48) & 31) << 5 * place for place, digit in enumerate(group))
        if count >> (bits - 1):
            count -= 1 << bits
        # From the fourth on, each is stored as its difference from the one two before.
        counts.append(count + counts[-2] if len(counts) > 2 else count)
    return counts
