"""labelme: a JSON file of shapes for each image."""

import base64
import io
import json
import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from coach_pipeline.datasets.formats import parts, shapes
from coach_pipeline.datasets.formats.locate import Locator
from coach_pipeline.datasets.formats.parts import (
    MAX_OBJECTS,
    Entry,
    Label,
    Part,
    PartsBuilder,
    Ticks,
)
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folder_of,
    name_of,
    spread,
    without_suffix,
    without_suffixes,
)
from coach_pipeline.datasets.text import class_name, decode_text

MAX_MEGABYTES = 100  # A file may hold its image too.
_SIGN = re.compile(r'"(shapes|imagePath|imageData)"\s*:')
_NO_SHAPES = re.compile(r'"shapes"\s*:\s*\[\s*\]')
_FLAG = re.compile(r'"flags"\s*:\s*\{\s*"')
_NO_OBJECTS = ("__ignore__", "_background_")
_AREAS = ("polygon", "rectangle", "circle", "mask", "rotation", "oriented_rectangle")


def is_here(tree: Tree) -> bool:
    return any(_SIGN.search(tree.start_of(file)) for file in spread(tree.ending_in(".json"), 20))


def has_only_flags(tree: Tree) -> bool:
    """Tell whether the files classify whole images, with `flags` and no shapes."""
    has_flags = False
    for start in map(tree.start_of, tree.ending_in(".json") if is_here(tree) else ()):
        if _SIGN.search(start) and not _NO_SHAPES.search(start):
            return False
        has_flags = has_flags or bool(_FLAG.search(start))
    return has_flags


def read_flags(tree: Tree) -> list[Ticks]:
    """Return each image's flags, if those are all that the files hold."""
    found = []
    locator = Locator(tree)
    files = tree.ending_in(".json") if has_only_flags(tree) else []
    for file in (file for file in files if _SIGN.search(tree.start_of(file))):
        try:
            content = json.loads(tree.read(file, MAX_MEGABYTES, decode_text) or "{}")
            flags = _flags(content)
        except (ValueError, AttributeError, RecursionError) as error:
            _report_not_labelme(tree, file, error)
            continue
        name = str(content.get("imagePath") or "")
        image = locator.find_by_stem(
            without_suffixes(file), name, file, split_of_folder(folder_of(file))
        )
        if image and not flags.pop("__ignore__", False) and flags:
            found.append((image, file, flags))
    return found


def read(tree: Tree) -> list[Part]:
    builder = PartsBuilder()
    locator = Locator(tree)
    unread: list[tuple[str, str]] = []
    tagged: list[tuple[Entry, str]] = []
    stems = set(map(without_suffix, tree.images))
    for file in tree.ending_in(".json"):
        start = tree.start_of(file)
        was_emptied = without_suffixes(file) in stems and not start.replace("\0", "").strip()
        if not (_SIGN.search(start) or was_emptied):
            continue
        text = tree.read(file, MAX_MEGABYTES, decode_text)
        if text is None:
            continue
        try:
            content = json.loads(text)
            size = parts.side(content.get("imageWidth")), parts.side(content.get("imageHeight"))
            if len(content["shapes"]) > MAX_OBJECTS:
                tree.error("too-large", file, f"It has over {MAX_OBJECTS:,} shapes. Split it.")
                continue
            flags = [name for name, is_set in _flags(content).items() if is_set]
            found = list[tuple[Hashable, Label]]()
            for shape in content["shapes"]:
                if shape["label"] in _NO_OBJECTS:
                    continue
                kind = shape.get("shape_type") or "polygon"
                if kind in _AREAS:
                    group = shape.get("group_id")
                    label = _label(kind, shape, builder.category(shape["label"]), size)
                    found.append((None if group is None else str(group), label))
                else:
                    unread.append((str(kind), file))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            _report_not_labelme(tree, file, error)
            continue
        split = split_of_folder(folder_of(file))
        name = str(content.get("imagePath") or "")
        if image := locator.find_by_stem(without_suffixes(file), name, file, split):
            entry = Entry("", name_of(image), image, file, size, shapes.grouped(found))
            builder.entries[split].append(entry)
            tagged += [(entry, name) for name in flags]
    built = builder.build()
    shapes.leave_out_tagged(tree, tagged, built)
    shapes.report_unread(tree, unread, built)
    return built


def _flags(content: Any) -> dict[str, bool]:
    flags = content.get("flags") or {}
    return {class_name(name): value is True for name, value in flags.items() if name}


def _report_not_labelme(tree: Tree, file: str, error: Exception) -> None:
    cause = f"it has no {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
    tree.error("not-labelme", file, f"This is not labelme's JSON: {cause}. Save it again.")


def _label(kind: str, shape: Any, category: int, size_wh: Sequence[int | None]) -> Label:
    points = [(parts.number(x), parts.number(y)) for x, y in shape["points"]]
    if not points:
        raise ValueError("a shape has no points")
    if kind == "polygon":
        return Label(category, None, [[value for point in points for value in point]])
    if kind == "circle":
        centre, on_the_rim = points
        radius = math.dist(centre, on_the_rim)
        return Label(category, None, [shapes.ellipse(*centre, radius, radius)])
    left, top = np.min(points, 0).tolist()
    if kind == "mask":
        return shapes.mask_label(category, _mask(shape["mask"]), int(left), int(top), size_wh)
    return Label(category, shapes.between(left, top, *np.max(points, 0).tolist()))


def _mask(text: str) -> np.typing.NDArray[np.bool_]:
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            return np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("a mask is not a PNG") from None
