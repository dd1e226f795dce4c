"""CVAT for images 1.1: one XML file for a task, a job or a project."""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from coach_pipeline.datasets.formats import parts, shapes
from coach_pipeline.datasets.formats.locate import Locator
from coach_pipeline.datasets.formats.parts import Entry, Label, Part, PartsBuilder, Ticks
from coach_pipeline.datasets.index.names import split_of_file, split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folded, folder_of, group_by, name_of, stem_of
from coach_pipeline.datasets.text import Element, class_name, parse_xml, text_at

MAX_MEGABYTES = 200
_MAX_SNIFFED = 200
_SIGN = re.compile(r"<annotations[\s>]")
_SHAPE = re.compile(r"<(box|polygon|ellipse|mask|points|polyline|skeleton|cuboid|track)\s")
_AREAS = ("box", "polygon", "ellipse", "mask")
_NO_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def find_files(tree: Tree) -> list[str]:
    files = sorted(tree.ending_in(".xml"), key=lambda file: "annotations" not in name_of(file))
    is_here = any(_SIGN.search(tree.start_of(file)) for file in files[:_MAX_SNIFFED])
    return sorted(file for file in files if is_here and _SIGN.search(tree.start_of(file)))


def has_only_tags(tree: Tree) -> bool:
    """Tell whether the files classify whole images, with tags and no shapes."""
    has_tags = False
    for text in (tree.start_of(file, MAX_MEGABYTES * 10**6) for file in find_files(tree)):
        if _SHAPE.search(text):
            return False
        has_tags = has_tags or "<tag " in text
    return has_tags


def read_tags(tree: Tree) -> list[Ticks]:
    """Return the tags of each image that has some, if those are all that the files hold."""
    _, tags = _read(tree, find_files(tree) if has_only_tags(tree) else [])
    by_image = group_by(tags, lambda pair: (pair[0].file, pair[0].origin))
    return [(*files, {tag: True for _, tag in own}) for files, own in by_image.items()]


def read(tree: Tree, files: Sequence[str]) -> list[Part]:
    built, tags = _read(tree, files)
    shapes.leave_out_tagged(tree, tags, built)
    return built


def _read(tree: Tree, files: Sequence[str]) -> tuple[list[Part], list[tuple[Entry, str]]]:
    """Return the shapes, and each tag with its image."""
    builder = PartsBuilder()
    tags: list[tuple[Entry, str]] = []
    locator = Locator(tree)
    frames = {stem_of(image): name_of(image) for image in tree.images if files}
    unread: list[tuple[str, str]] = []

    def add_image(image: Element, file: str, subset: str) -> None:
        name = image.attrib["name"]
        name = frames.get(folded(name), name)  # A video's frames have no suffix.
        size = parts.side(image.get("width")), parts.side(image.get("height"))
        labels = _labels(image, builder, size)
        unread.extend((str(one.tag), file) for one in image if one.tag not in (*_AREAS, "tag"))
        split = split_of_folder(subset) or split_of_file(file)
        if found := locator.find(f"{subset}/{name}" if image.get("subset") else name, file, split):
            entry = Entry("", name_of(found), found, file, size, labels)
            builder.entries[split or split_of_folder(folder_of(found))].append(entry)
            tags.extend((entry, class_name(t.get("label"))) for t in image.iterfind("tag"))

    for file in files:
        try:
            root = tree.read(file, MAX_MEGABYTES, parse_xml)
            if root is None:
                continue
            if root.find("track") is not None:
                raise ValueError("it has tracks, so it is CVAT for video")
            for label in root.iterfind("meta/*/labels/label"):
                if text_at(label, "type") not in _NO_AREA and not text_at(label, "parent"):
                    builder.category(text_at(label, "name"))
            subset = text_at(root, "meta/task/subset") or text_at(root, "meta/job/subset")
            for image in root.iterfind("image"):
                add_image(image, file, image.get("subset", subset))
        except (ValueError, KeyError) as error:
            cause = f"an element has no {error}" if isinstance(error, KeyError) else error
            message = f"This is not CVAT for images 1.1: {cause!s:.200}. Export it again, as that."
            tree.error("not-cvat", file, message)
    built = builder.build()
    shapes.report_unread(tree, unread, built)
    return built, tags


def _labels(image: Element, builder: PartsBuilder, size_wh: Sequence[int | None]) -> list[Label]:
    if len(image) > parts.MAX_OBJECTS:
        raise ValueError(f"an image has over {parts.MAX_OBJECTS:,} shapes")
    found = list[tuple[Hashable, Label]]()
    for shape in image:
        if shape.tag in _AREAS:
            label = _label(shape, builder.category(shape.attrib["label"]), size_wh)
            found.append((parts.number(shape.get("group_id") or 0) or None, label))
    return shapes.grouped(found)


def _label(shape: Element, category: int, size_wh: Sequence[int | None]) -> Label:
    def numbers(names: str) -> list[float]:
        return [parts.number(shape.attrib[name]) for name in names.split()]

    rotation = parts.number(shape.get("rotation", 0))
    if shape.tag == "box":
        return Label(category, shapes.turned(shapes.between(*numbers("xtl ytl xbr ybr")), rotation))
    if shape.tag == "ellipse":
        x, y, across, down = numbers("cx cy rx ry")
        return Label(category, None, [shapes.ellipse(x, y, across, down, rotation)])
    if shape.tag == "polygon":
        points = [point.split(",") for point in shape.attrib["points"].strip("; ").split(";")]
        if any(len(point) != 2 for point in points):
            raise ValueError("a polygon's points are not x,y;x,y")
        return Label(category, None, [[parts.number(value) for point in points for value in point]])
    left, top, width, height = map(int, numbers("left top width height"))
    runs = [int(parts.number(run)) for run in shape.attrib["rle"].split(",")]
    if min(*runs, width, height) < 0 or not sum(runs) == width * height <= shapes.MAX_PIXELS:
        raise ValueError("a mask's rle does not fill its width and height")
    mask = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
    return shapes.mask_label(category, mask, left, top, size_wh)
