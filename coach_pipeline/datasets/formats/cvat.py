"""CVAT for images 1.1: one XML file for a task, a job or a project."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from xml.etree.ElementTree import Element

import numpy as np

from coach_pipeline.datasets.formats import parts, shapes
from coach_pipeline.datasets.formats.locate import Locator, NotFound
from coach_pipeline.datasets.formats.parts import ClassNames, Entry, Label, Part
from coach_pipeline.datasets.formats.xml_text import read_xml, text_at
from coach_pipeline.datasets.index.names import split_of_file, split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folded, folder_of, name_of, stem_of

MAX_MEGABYTES = 200
_MAX_SNIFFED = 200
_SIGN = re.compile(rb"<annotations[\s>]")
_AREAS = ("box", "polygon", "ellipse", "mask")
_NO_AREA = ("tag", "points", "polyline", "skeleton", "cuboid")


def find_files(tree: Tree) -> list[str]:
    files = sorted(tree.ending_in(".xml"), key=lambda file: "annotations" not in name_of(file))
    is_here = any(_SIGN.search(tree.start_of(file)) for file in files[:_MAX_SNIFFED])
    return sorted(file for file in files if is_here and _SIGN.search(tree.start_of(file)))


def read(tree: Tree, files: Sequence[str]) -> list[Part]:
    reader = _Reader(tree)
    for file in files:
        try:
            if (root := read_xml(tree, file, MAX_MEGABYTES)) is not None:
                reader.add(root, file)
        except (ValueError, KeyError) as error:
            cause = f"an element has no {error}" if isinstance(error, KeyError) else error
            message = f"This is not CVAT for images 1.1: {cause!s:.200}. Export it again, as that."
            tree.error("not-cvat", file, message)
    entries = reader.entries
    reader.unread.report(tree, sum(len(e.labels) for some in entries.values() for e in some))
    return reader.classes.parts(entries)


class _Reader:
    def __init__(self, tree: Tree) -> None:
        self._tree, self.classes, self.unread = tree, ClassNames(), shapes.UnreadShapes()
        self.entries: dict[str | None, list[Entry]] = defaultdict(list)
        self._frames = {stem_of(image): name_of(image) for image in tree.images}

    def add(self, root: Element, file: str) -> None:
        if root.find("track") is not None:
            raise ValueError("it has tracks, so it is CVAT for video")
        for label in root.iterfind("meta/*/labels/label"):
            if text_at(label, "type") not in _NO_AREA and not text_at(label, "parent"):
                self.classes.place(text_at(label, "name"))
        own = text_at(root, "meta/task/subset") or text_at(root, "meta/job/subset")
        locators: dict[str, Locator] = {}
        for image in root.iterfind("image"):
            subset, name = image.get("subset", own), image.attrib["name"]
            split = split_of_folder(subset) or split_of_file(file)
            locator = locators.setdefault(subset, Locator(self._tree, folder_of(file), split))
            size = parts.side(image.get("width")), parts.side(image.get("height"))
            labels = self._labels(image, file, size)
            name = self._frames.get(folded(name), name)  # A video's frames have no suffix.
            try:
                found = locator.find(f"{subset}/{name}" if image.get("subset") else name, file)
            except NotFound as fault:
                self._tree.error(fault.code, fault.file, str(fault))
                continue
            split = split or split_of_folder(folder_of(found))
            self.entries[split].append(Entry("", name_of(found), found, file, size, labels))

    def _labels(self, image: Element, file: str, size_wh: Sequence[int | None]) -> list[Label]:
        found = list[tuple[Hashable, Label]]()
        if len(image) > parts.MAX_OBJECTS:
            raise ValueError(f"an image has over {parts.MAX_OBJECTS:,} shapes")
        for shape in image:
            if shape.tag in _AREAS:
                label = _label(shape, self.classes.place(shape.attrib["label"]), size_wh)
                found.append((parts.number(shape.get("group_id") or 0) or None, label))
            elif shape.tag != "tag":
                self.unread.add(shape.tag, file)
        return shapes.grouped(found)


def _label(shape: Element, category: int, size_wh: Sequence[int | None]) -> Label:
    def numbers(names: str) -> list[float]:
        return [parts.number(shape.attrib[name]) for name in names.split()]

    rotation = parts.number(shape.get("rotation", 0))
    if shape.tag == "box":
        return Label(category, parts.turned(parts.between(*numbers("xtl ytl xbr ybr")), rotation))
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
