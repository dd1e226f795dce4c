"""labelme: a JSON file of shapes for each image."""

import base64
import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from PIL import Image

from coach_pipeline.datasets.formats import parts, shapes
from coach_pipeline.datasets.formats.locate import ImagesByStem
from coach_pipeline.datasets.formats.parts import ClassNames, Entry, Label, Part
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of, name_of, spread, without_suffix

MAX_MEGABYTES = 100  # A file may hold its image too.
_SIGN = re.compile(rb'"(shapes|imagePath|imageData)"\s*:')
_NO_OBJECTS = ("__ignore__", "_background_")
_TURNED = ("rotation", "oriented_rectangle")


def is_here(tree: Tree) -> bool:
    return any(_SIGN.search(tree.start_of(file)) for file in spread(tree.ending_in(".json"), 20))


def read(tree: Tree) -> list[Part]:
    classes, images, unread = ClassNames(), ImagesByStem(tree), shapes.UnreadShapes()
    entries: dict[str | None, list[Entry]] = defaultdict(list)
    beside = set(map(without_suffix, tree.images))
    for file in tree.ending_in(".json"):
        is_own = _SIGN.search(start := tree.start_of(file)) or (
            without_suffix(file) in beside and not start.strip()
        )
        if not is_own or (text := tree.read_text(file, MAX_MEGABYTES)) is None:
            continue
        try:
            content = json.loads(text)
            size = parts.side(content.get("imageWidth")), parts.side(content.get("imageHeight"))
            found = list[tuple[Hashable, Label]]()
            if len(content["shapes"]) > parts.MAX_OBJECTS:
                tree.error(
                    "too-large", file, f"It has over {parts.MAX_OBJECTS:,} shapes. Split it."
                )
                continue
            for shape in content["shapes"]:
                if shape["label"] in _NO_OBJECTS:
                    continue
                if label := _label(shape, classes, size):
                    group = shape.get("group_id")
                    found.append((None if group is None else str(group), label))
                else:
                    unread.add(shape.get("shape_type"), file)
            named = str(content.get("imagePath") or "")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else f"{error!s:.200}"
            tree.error("not-labelme", file, f"This is not labelme's JSON: {cause}. Save it again.")
            continue
        split = split_of_folder(folder_of(file))
        if image := images.find(file, without_suffix(file), named, split):
            entries[split].append(
                Entry("", name_of(image), image, file, size, shapes.grouped(found))
            )
    unread.report(tree, sum(len(entry.labels) for some in entries.values() for entry in some))
    return classes.parts(entries)


def _label(shape: Any, classes: ClassNames, size_wh: Sequence[int | None]) -> Label | None:
    kind = shape.get("shape_type") or "polygon"
    if kind not in ("polygon", "rectangle", "circle", "mask", *_TURNED):
        return None
    if not (points := [(parts.number(x), parts.number(y)) for x, y in shape["points"]]):
        raise ValueError("a shape has no points")
    category = classes.place(shape["label"])
    (left, top), (right, bottom) = np.min(points, 0).tolist(), np.max(points, 0).tolist()
    if kind == "polygon":
        return Label(category, None, [[value for point in points for value in point]])
    if kind == "circle":
        centre, on_the_rim = points
        radius = math.dist(centre, on_the_rim)
        return Label(category, None, [shapes.ellipse(*centre, radius, radius)])
    if kind == "mask":
        return shapes.mask_label(category, _mask(shape["mask"]), int(left), int(top), size_wh)
    return Label(category, parts.between(left, top, right, bottom))


def _mask(text: str) -> np.typing.NDArray[np.bool_]:
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            return np.asarray(image.convert("L")) > 0
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("a mask is not a PNG") from None
