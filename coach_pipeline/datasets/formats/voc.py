"""Pascal VOC: an XML file for each image, in split folders or with lists in ImageSets/."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from coach_pipeline.datasets.formats import parts, shapes
from coach_pipeline.datasets.formats.locate import Locator
from coach_pipeline.datasets.formats.parts import Box, Entry, Label, Part, PartsBuilder
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    group_by,
    name_of,
    spread,
    suffix_of,
    without_suffix,
    without_suffixes,
)
from coach_pipeline.datasets.text import Element, parse_xml, text_at

MAX_MEGABYTES = 20
Lists = dict[str, dict[str, str]]  # For each listed image, its splits and the lists that say so.


def is_here(tree: Tree) -> bool:
    starts = map(tree.start_of, spread(tree.ending_in(".xml"), 20))
    return any(re.search(r"<(!DOCTYPE )?annotation\b", start) for start in starts)


def read(tree: Tree) -> list[Part]:
    builder = PartsBuilder()
    locator = Locator(tree)
    unlisted = []
    for files, lists in _years(tree):
        seen = set()
        for file in files:
            split = split_of_folder(folder_of(file))
            stem = _listed_as(file, lists)
            seen.add(stem)
            if lists and not split and stem not in lists:
                unlisted.append(file)
                continue
            # One that is in two lists goes to both, for the check of leaks to find.
            for each in [split] if split or not lists else list(lists[stem]):
                if entry := _entry(tree, file, each, builder, locator):
                    builder.entries[each].append(entry)
        for stem in sorted(lists.keys() - seen):  # Background, or nothing at all.
            for split, listing in lists[stem].items():
                if image := locator.find_by_stem(stem, "", listing, split):
                    builder.entries[split].append(Entry("", name_of(image), image, listing))
    if unlisted:
        message = f"{len(unlisted)} file(s) such as this are in no list of ImageSets. List them."
        tree.warn("unused-annotations", unlisted[0], message)
        tree.opened.update(unlisted)
    return builder.build()


def _years(tree: Tree) -> Iterator[tuple[list[str], Lists]]:
    """Yield the XML files beside each ImageSets, with its lists: VOC2007's, then VOC2012's."""
    texts = tree.ending_in(".txt")
    matches = (re.match("(?i)(.*?)imagesets/", file) for file in texts)
    roots = {match[1] for match in matches if match}
    xmls = tree.ending_in(".xml")
    by_root = group_by(xmls, lambda xml: max(filter(xml.startswith, roots), key=len, default=""))
    for root, files in by_root.items():
        if len(by_root) == 1:
            listings = [file for file in texts if "imagesets/" in file.lower() or "/" not in file]
        else:
            listings = [f for f in texts if f.lower().startswith(f"{root}imagesets/".lower())]
        yield files, _image_sets(tree, listings)


def _listed_as(file: str, lists: Lists) -> str:
    steps = folded(without_suffixes(file)).split("/")
    tails = ("/".join(steps[start:]) for start in range(len(steps)))
    return next((tail for tail in tails if tail in lists), steps[-1])


def _image_sets(tree: Tree, files: list[str]) -> Lists:
    files = [file for file in files if "/main/" in file.lower()] or files
    named = {file: split_of_folder(without_suffix(name_of(file))) for file in files}
    listings = [file for file in files if named[file]]
    if "train" not in named.values():
        listings += [f for f in files if name_of(f).lower() in ("trainval.txt", "default.txt")]
    lists: Lists = defaultdict(dict)
    for file in listings:
        for line in filter(None, tree.read_lines(file, 200)):
            stem = folded(line.replace("\\", "/"))
            if suffix_of(stem) in (".xml", ".jpg", ".jpeg", ".png"):
                stem = without_suffix(name_of(stem))
            if named[file] or stem not in lists:
                lists[stem][named[file] or "train"] = file
    return dict(lists)


def _entry(
    tree: Tree, file: str, split: str | None, builder: PartsBuilder, locator: Locator
) -> Entry | None:
    try:
        root = tree.read(file, MAX_MEGABYTES, parse_xml)
        if root is None:
            return None
        if str(root.tag).rpartition("}")[2] != "annotation":
            message = "This is not Pascal VOC, as the other XML files are, so it is not used."
            tree.warn("unused-annotations", file, message)
            return None
        size = parts.side(text_at(root, "size/width")), parts.side(text_at(root, "size/height"))
        # Roboflow and supervision count pixels from 1, and sign their files.
        first = int(text_at(root, "source/database").startswith("roboflow"))
        labels = [_label(object_, builder, first) for object_ in root.iterfind("{*}object")]
    except ValueError as error:
        tree.error("not-voc", file, f"This is not Pascal VOC: {error}. Fix it.")
        return None
    image = locator.find_by_stem(without_suffixes(file), text_at(root, "filename"), file, split)
    return Entry("", name_of(image), image, file, size, labels) if image else None


def _label(object_: Element, builder: PartsBuilder, first: int) -> Label:
    name = text_at(object_, "name")
    category = builder.category(name)
    points = [p.text for p in object_.iterfind("{*}polygon/*") if re.match(r"[xy]\d", str(p.tag))]
    outline = [[parts.number(value) - first for value in points]] if points else None
    box = _box(object_, first)
    if not (box or outline):
        raise ValueError(f"an object named {name:.40} has no bndbox")
    return Label(category, box, outline)


def _box(object_: Element, first: int) -> Box | None:
    def numbers(parent: str, names: str) -> list[float]:
        return [parts.number(text_at(object_, f"{parent}/{name}")) for name in names.split()]

    if object_.find("{*}robndbox") is not None:  # roLabelImg's.
        x, y, width, height, angle = numbers("robndbox", "cx cy w h angle")
        return shapes.turned((x - width / 2, y - height / 2, width, height), math.degrees(angle))
    if object_.find("{*}bndbox") is None:
        return None
    box = shapes.between(*(edge - first for edge in numbers("bndbox", "xmin ymin xmax ymax")))
    for attribute in object_.iterfind("{*}attributes/{*}attribute"):
        if text_at(attribute, "name") == "rotation":  # CVAT's.
            return shapes.turned(box, parts.number(text_at(attribute, "value")))
    return box
