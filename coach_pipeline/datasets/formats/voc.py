"""Pascal VOC: an XML file for each image, in split folders or with lists in ImageSets/."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from coach_pipeline.datasets.formats import parts
from coach_pipeline.datasets.formats.locate import Locator, NotFound
from coach_pipeline.datasets.formats.parts import Category, Entry, Label, Part
from coach_pipeline.datasets.index.split_names import split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    name_of,
    read_plain_file,
    suffix_of,
    without_suffix,
)

MAX_MEGABYTES = 20
_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


def is_here(tree: Tree) -> bool:
    for file in tree.ending_in(".xml")[:20]:
        with suppress(OSError):
            start = read_plain_file(tree.root / file, 4096).replace(b"\0", b"")
            if re.search(rb"<(!DOCTYPE )?annotation\b", start):
                return True
    return False


def read(tree: Tree) -> list[Part]:
    reader, lists = _Reader(tree), _image_sets(tree)
    entries: dict[str | None, list[Entry]] = defaultdict(list)
    unlisted, seen = [], set()
    for file in tree.ending_in(".xml"):
        split = split_of_folder(folder_of(file))
        stem = _listed_as(file, lists)
        seen.add(stem)
        if lists and not split and stem not in lists:
            unlisted.append(file)
            continue
        # One that is in two lists goes to both, for the check of leaks to find.
        for each in [split] if split or not lists else list(lists[stem]):
            if entry := reader.entry(file, each):
                entries[each].append(entry)
    for stem in sorted(lists.keys() - seen):  # Background, or nothing at all.
        for split, listing in lists[stem].items():
            if image := reader.image(listing, stem, None, split):
                entries[split].append(Entry("", name_of(image), image, listing))
    if unlisted:
        message = f"{len(unlisted)} file(s) such as this are in no list of ImageSets. List them."
        tree.warn("unused-annotations", unlisted[0], message)

    names = sorted(reader.classes)
    places = {reader.classes[name]: place for place, name in enumerate(names)}
    for found in entries.values():
        parts.name_by_stem(found)
        for label in (label for entry in found for label in entry.labels):
            label.category = places[label.category]
    categories = [Category(id_, name) for id_, name in enumerate(names, start=1)]
    return [Part(s, folder_of(e[0].origin), categories, e) for s, e in entries.items()]


def _listed_as(file: str, lists: dict[str, dict[str, str]]) -> str:
    steps = folded(without_suffix(file)).split("/")
    tails = ("/".join(steps[start:]) for start in range(len(steps)))
    return next((tail for tail in tails if tail in lists), steps[-1])


def _image_sets(tree: Tree) -> dict[str, dict[str, str]]:
    """For each listed image, its splits and the lists that say so."""
    files = [f for f in tree.ending_in(".txt") if "imagesets/" in f.lower() or "/" not in f]
    files = [file for file in files if "/main/" in file.lower()] or files
    named = {file: split_of_folder(without_suffix(name_of(file))) for file in files}
    rest = [file for file in files if name_of(file).lower() in ("trainval.txt", "default.txt")]
    if "train" in named.values():
        rest = []
    lists: dict[str, dict[str, str]] = defaultdict(dict)
    for file in (*(file for file in files if named[file]), *rest):
        for line in filter(None, map(str.strip, (tree.read_text(file, 200) or "").splitlines())):
            stem = folded(line.replace("\\", "/"))
            if suffix_of(stem) in (".xml", ".jpg", ".jpeg", ".png"):
                stem = without_suffix(name_of(stem))
            if named[file] or stem not in lists:
                lists[stem][named[file] or "train"] = file
    return dict(lists)


def _parse(content: bytes) -> Element:
    """Decoded first, so that what is searched for entities is exactly what is parsed."""
    encoding: str = json.detect_encoding(content)
    if encoding == "utf-8" and (declared := _DECLARED_ENCODING.match(content)):
        encoding = declared[1].decode()
        encoding = "utf-8" if encoding.lower().startswith("utf") else encoding
    if "<!ENTITY" in (text := content.decode(encoding)):
        raise ValueError("it declares entities, which coach never expands")
    return ElementTree.fromstring(text.strip().rstrip("\x1a"))


def _text(element: Element, path: str) -> str:
    return (element.findtext("/".join(f"{{*}}{tag}" for tag in path.split("/"))) or "").strip()


class _Reader:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.classes: dict[str, int] = {}
        self._locators: dict[tuple[str, str | None], Locator] = {}
        self._names: dict[str, set[str]] = defaultdict(set)
        for image in tree.images:
            if "segmentation" not in folder_of(image).lower():  # VOC's masks share their names.
                self._names[folded(without_suffix(name_of(image)))].add(name_of(image))

    def entry(self, file: str, split: str | None) -> Entry | None:
        if (content := self._tree.read_bytes(file, MAX_MEGABYTES)) is None:
            return None
        try:
            root = _parse(content)
            if root.tag.rpartition("}")[2] != "annotation":
                self._tree.warn("unused-annotations", file, "This is not Pascal VOC. Remove it.")
                return None
            size = (parts.side(_text(root, "size/width")), parts.side(_text(root, "size/height")))
            # Roboflow and supervision count pixels from 1, and sign their files.
            first = int(_text(root, "source/database").startswith("roboflow"))
            labels = [self._label(object_, first) for object_ in root.iterfind("{*}object")]
        except (ValueError, LookupError, ElementTree.ParseError) as error:
            self._tree.error("not-voc", file, f"This is not Pascal VOC: {error}. Fix it.")
            return None
        image = self.image(file, without_suffix(file), _text(root, "filename"), split)
        return Entry("", name_of(image), image, file, size, labels) if image else None

    def image(self, origin: str, stem: str, named: str | None, split: str | None) -> str | None:
        """By the file's own name first: <filename> goes stale when pairs are renamed."""
        names = self._names.get(folded(name_of(stem)), set())
        if names:
            name = named if named in names else min(names)
            named = f"{name_of(folder_of(stem))}/{name}".lstrip("/")
        key = (folder_of(origin), split)
        if key not in self._locators:
            self._locators[key] = Locator(self._tree, *key)
        try:
            return self._locators[key].find(named or name_of(stem), origin)
        except NotFound as fault:
            message = str(fault)
            if fault.code == "missing-image":
                message = f"Its image, {named or stem!r:.200}, is missing. Restore it."
            self._tree.error(fault.code, origin, message)
            return None

    def _label(self, object_: Element, first: int) -> Label:
        name = parts.class_name(_text(object_, "name"))
        category = self.classes.setdefault(name, len(self.classes))
        points = [p.text for p in object_.iterfind("{*}polygon/*") if re.match(r"[xy]\d", p.tag)]
        outline = [[parts.number(value) - first for value in points]] if points else None
        if object_.find("{*}bndbox") is None:
            if not outline:
                raise ValueError(f"an object named {name:.40} has no bndbox")
            return Label(category, None, outline)
        left, top, right, bottom = (
            parts.number(_text(object_, f"bndbox/{edge}")) - first
            for edge in ("xmin", "ymin", "xmax", "ymax")
        )
        return Label(category, (left, top, right - left, bottom - top), outline)
