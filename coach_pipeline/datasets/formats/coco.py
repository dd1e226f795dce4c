"""COCO: Roboflow's layout, the classic `annotations/instances_*.json`, or one file and a folder."""

import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from coach_pipeline.datasets.formats import parts, shapes
from coach_pipeline.datasets.formats.locate import Locator
from coach_pipeline.datasets.formats.parts import Category, Entry, Label, Part
from coach_pipeline.datasets.index.names import split_of_file
from coach_pipeline.datasets.index.tree import Tree, group_by, name_of
from coach_pipeline.datasets.text import class_name, decode_text, storable
from coach_runtime.images.detections import Id

T = TypeVar("T")

ROBOFLOW_FILE = "_annotations.coco.json"
MAX_MEGABYTES, MAX_CONTAINERS = 1000, 20_000_000

_USUAL_NAME = re.compile(
    r"(instances.*|.*annotations?\b.*|.*coco.*|result|labels|train\w*|val\w*|test\w*)\.json"
)
_OTHER_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info", "labels_")
_MAX_SNIFFED, _MAX_FAULTS = 200, 20
_FIX = "Fix it or export the dataset again."


def find_files(tree: Tree, by_name: bool) -> list[str]:
    """Return those with a name that tools use, or those of any name that look like COCO inside."""
    files = tree.ending_in(".json")
    if any(name_of(file).startswith("instances") for file in files):
        files = [file for file in files if not name_of(file).startswith(_OTHER_TASKS)]
    if by_name:
        files = [file for file in files if _USUAL_NAME.fullmatch(name_of(file).lower())]
        if sure := [
            f for f in files if name_of(f).lower().startswith(("instances", ROBOFLOW_FILE))
        ]:
            return sure
    return [file for file in files[:_MAX_SNIFFED] if _looks_like_coco(tree, file)]


def read(tree: Tree, files: list[str]) -> list[Part]:
    if unused := [file for file in find_files(tree, by_name=False) if file not in files]:
        message = f"It looks like COCO, but the labels are taken from {files[0]}. Keep one."
        tree.warn("unused-annotations", unused[0], message)
        tree.opened.update(unused)
    found = list(filter(None, (_File(tree, file).read() for file in files)))
    _settle_crowds(tree, found)
    return found


def _settle_crowds(tree: Tree, found: Sequence[Part]) -> None:
    """Read as objects the crowds that only a tool calls so, and say how many there are of each."""
    totals = Counter[str]()
    crowds: list[tuple[str, Label, str]] = []
    for part in found:
        labels = [label for entry in part.entries for label in entry.labels]
        totals.update(part.categories[label.category].name for label in labels)
        crowds += [(part.categories[x.category].name, x, part.origin) for x in labels if x.crowd]
    counts = Counter(name for name, _, _ in crowds)
    for name, label, _ in crowds:
        label.crowd = not label.is_brush_mask and counts[name] <= totals[name] / 2
    for is_crowd, own in group_by(crowds, lambda crowd: crowd[1].crowd).items():
        effect = (
            "are crowds, which are left out of training and scored by COCO's rule"
            if is_crowd
            else "have `iscrowd: 1`, as CVAT gives every brush mask, but are read as objects and "
            "not as crowds"
        )
        classes = ", ".join(sorted({name for name, _, _ in own}))
        tree.warn("crowds", own[0][2], f"{len(own):,} label(s) of {classes:.300} {effect}.")


def _looks_like_coco(tree: Tree, file: str) -> bool:
    start = tree.start_of(file, 1 << 20)
    is_another = '"from_name"' in start or '"coordinates"' in start  # Label Studio, Create ML.
    return '"images"' in start or ('"annotations"' in start and not is_another)


class _File:
    def __init__(self, tree: Tree, file: str) -> None:
        self._tree = tree
        self._file = file
        self._faults = 0

    def read(self) -> Part | None:
        coco = self._parse()
        if coco is None:
            return None
        categories = list(self._each(coco, "categories", _category))
        entries = list(self._each(coco, "images", self._entry))
        category_of = self._index("category", categories)
        entry_of = self._index("image", entries)
        strays: dict[str, Counter[str]] = {"image": Counter(), "category": Counter()}
        for image, category, label in self._each(coco, "annotations", _annotation):
            if image not in entry_of:
                strays["image"][image] += 1
            elif category not in category_of:
                strays["category"][category] += 1
            else:
                label.category = category_of[category]
                entries[entry_of[image]].labels.append(label)
        for kind, ids in strays.items():
            if ids and not self._faults:
                self._error(
                    f"unknown-{kind}",
                    f"{ids.total()} annotation(s) refer to an unlisted {kind}, such as id "
                    f"{next(iter(ids))}. List it or remove them.",
                )
        split = split_of_file(self._file)
        return Part(split, self._file, categories, self._located(entries, split))

    def _error(self, code: str, message: str) -> None:
        self._tree.error(code, self._file, message)

    def _parse(self) -> dict[str, Any] | None:
        text = self._tree.read(self._file, MAX_MEGABYTES, decode_text)
        if text is None:
            return None
        if text.count("[") + text.count("{") > MAX_CONTAINERS:
            self._error("too-large", f"It has over {MAX_CONTAINERS:,} lists and objects. Split it.")
            return None
        try:
            coco = json.loads(text, object_hook=_shrink)
        except RecursionError:
            self._error("broken-json", f"Its lists are nested hundreds deep. {_FIX}")
            return None
        except ValueError as error:
            self._error("broken-json", f"This is not valid JSON: {error}. {_FIX}")
            return None
        if isinstance(coco, dict) and "images" in coco:
            return coco
        self._error("not-coco", "This is not COCO: it has no `images`. Export the dataset as COCO.")
        return None

    def _each(self, coco: dict[str, Any], section: str, read: Callable[[Any], T]) -> Iterator[T]:
        items = coco.pop(section, None) or []
        if not isinstance(items, list):
            self._fault(section, "this is not a list")
            return
        for index, item in enumerate(items):
            items[index] = None  # So that the file is not held twice.
            try:
                yield read(item)
            except ValueError as error:
                self._fault(f"{section}[{index}]", error)

    def _fault(self, where: str, cause: object) -> None:
        self._faults += 1
        if self._faults <= _MAX_FAULTS:
            self._error("not-coco", f"This is not COCO at {where}: {cause}. {_FIX}")

    def _entry(self, item: Any) -> Entry:
        id_ = _id(_field(item, "id"))
        name = _field(item, "file_name", "filename", "path", "coco_url")
        if not (isinstance(name, str) and name):
            raise ValueError("its file_name is not text")
        size = (parts.side(item.get("width")), parts.side(item.get("height")))
        return Entry(id_, storable(name), "", self._file, size)

    def _index(self, kind: str, items: Sequence[Category | Entry]) -> dict[str, int]:
        indices: dict[str, int] = {}
        for index, item in enumerate(items):
            if indices.setdefault(str(item.id), index) != index:
                message = f"More than one {kind} has the id {item.id}. Give each its own."
                self._error("duplicate-id", message)
        return indices

    def _located(self, entries: list[Entry], split: str | None) -> list[Entry]:
        locator = Locator(self._tree)
        firsts: dict[object, Entry] = {}
        for entry in entries:
            entry.file = locator.find(entry.file_name, self._file, split) or ""
            first = firsts.setdefault((entry.file_name, entry.size_wh), entry)
            # Merged exports list an image once for each, with a part of its objects.
            if first is not entry:
                known = {(one.category, one.box_xywh) for one in first.labels if one.box_xywh}
                first.labels += [x for x in entry.labels if (x.category, x.box_xywh) not in known]
        return [entry for entry in firsts.values() if entry.file]


@dataclass(slots=True)
class _Object:
    """An annotation, made small as it is parsed. A million dictionaries would take gigabytes."""

    image_id: Any
    category_id: Any
    bbox: Any
    iscrowd: Any
    segmentation: Any
    rotation: Any  # CVAT's, in degrees. Its bbox is the box before it was turned.
    is_cvats: bool


def _shrink(fields: dict[str, Any]) -> Any:
    if "image_id" not in fields or "category_id" not in fields:
        return fields
    outline = fields.get("segmentation")
    if outline and type(outline) is list:
        with suppress(TypeError, OverflowError):
            outline = [array("d", polygon) for polygon in outline]
    attributes = fields.get("attributes")
    rotation = attributes.get("rotation") if type(attributes) is dict else None
    ids = fields["image_id"], fields["category_id"]
    shape = fields.get("bbox"), fields.get("iscrowd"), outline or None, rotation
    return _Object(*ids, *shape, is_cvats=type(attributes) is dict and "occluded" in attributes)


def _category(item: Any) -> Category:
    id_ = _id(_field(item, "id"))
    name = class_name(_field(item, "name"))
    with suppress(ValueError):
        return Category(id_, name, class_name(item.get("supercategory")))
    return Category(id_, name)


def _annotation(item: Any) -> tuple[str, str, Label]:
    """Return the image's and the category's id as text, since tools mix 7 and "7"."""
    if not isinstance(item, _Object):
        _field(item, "image_id")
        raise ValueError("it has no category_id")
    box = None
    if item.bbox not in (None, []) or not item.segmentation:
        if not (isinstance(item.bbox, list) and len(item.bbox) == 4):
            raise ValueError("its bbox is not [left, top, width, height]")
        left, top, width, height = map(parts.number, item.bbox)
        box = (left, top, width, height)
        if item.rotation and not item.segmentation:  # An outline is written as it lies.
            box = shapes.turned(box, parts.number(item.rotation))
    crowd = str(item.iscrowd).lower()
    if crowd not in ("none", "0", "false", "0.0", "", "1", "true", "1.0"):
        raise ValueError("its iscrowd is not 0 or 1")
    label = Label(0, box, item.segmentation, crowd[:1] in ("1", "t"))
    label.is_brush_mask = item.is_cvats and isinstance(item.segmentation, dict)
    return str(_id(item.image_id)), str(_id(item.category_id)), label


def _id(value: Any) -> Id:
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    if type(value) is not str:
        raise ValueError(f"{value!r:.40} is not an id")
    return storable(value)


def _field(item: Any, *names: str) -> Any:
    if not isinstance(item, dict):
        raise ValueError("this is not an object with named fields")
    for name in names:
        if item.get(name) is not None:
            return item[name]
    raise ValueError(f"it has no {names[0]}")
