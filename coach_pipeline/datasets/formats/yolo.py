"""YOLO: a text file of boxes or polygons for each image, and data.yaml or a list of names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from coach_pipeline.datasets.formats import parts
from coach_pipeline.datasets.formats.locate import Locator, NotFound
from coach_pipeline.datasets.formats.parts import Category, Entry, Label, Part
from coach_pipeline.datasets.formats.yaml_text import parse_yaml
from coach_pipeline.datasets.index.split_names import SPLIT_NAMES, split_of_file, split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    name_of,
    suffix_of,
    without_suffix,
)

MAX_YAML_MEGABYTES, MAX_LABEL_MEGABYTES = 1, 50
_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_NAME_LISTS = ("classes.txt", "obj.names", "_darknet.labels", "classes.names")
_NOT_LABELS = re.compile(r"classes|readme.*|licen[sc]e.*|notes?|labels|labelmap")
_MAX_FAULTS = 3  # In one file.


def find_file(tree: Tree) -> str | None:
    """The outermost file that names the classes."""
    yamls = [file for file in tree.ending_in(".yaml", ".yml") if name_of(file) != "coach.yaml"]
    usual = [file for file in yamls if name_of(file).lower() in _USUAL_YAML]
    lists = [file for name in _NAME_LISTS for file in tree.by_name.get(name, ())]
    if not usual:
        usual = [file for file in yamls[:50] if _has_names(tree, file)]
    return min(usual or lists, key=lambda file: file.count("/"), default=None)


def _has_names(tree: Tree, file: str) -> bool:
    if not 0 < tree.stamps[file][0] <= MAX_YAML_MEGABYTES * 10**6:
        return False
    content = (tree.read_bytes(file, MAX_YAML_MEGABYTES) or b"").replace(b"\0", b"")
    return bool(re.search(rb"(^|\W)names\W*:", content))


def read(tree: Tree, file: str) -> list[Part]:
    if (text := tree.read_text(file, MAX_YAML_MEGABYTES)) is None:
        return []
    try:
        is_yaml = suffix_of(file) in (".yaml", ".yml")
        data = parse_yaml(text) if is_yaml else {"names": text.rstrip().splitlines()}
        categories = _categories(data)
    except ValueError as error:
        tree.error("not-yolo", file, f"{str(error)[0].upper()}{str(error)[1:]}")
        return []
    reader = _Labels(tree, categories, has_keypoints="kpt_shape" in data)
    splits = _named_splits(tree, file, data) or _splits_by_folder(tree, reader)
    taken = {image for images in splits.values() for image in images}
    for split, images in _in_folders(tree, reader).items():  # One that data.yaml does not name.
        is_labelled = any(map(reader.file_for, images))
        if split and split not in splits and is_labelled and taken.isdisjoint(images):
            splits[split] = images
    found = [
        Part(split, file, categories, reader.entries(images), is_normalised=True)
        for split, images in splits.items()
    ]
    reader.report_orphans()
    return found


def _categories(data: Any) -> list[Category]:
    names = data.get("names") if isinstance(data, dict) else None
    if not (names and isinstance(names, list | dict)):
        raise ValueError("it does not name the classes. Add them, as in `names: [scratch, dent]`.")
    try:
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        found = {int(id_): parts.class_name(name) for id_, name in numbered}
    except (ValueError, TypeError) as error:
        raise ValueError(f"in `names`, {error}. Give each class's number a name.") from None
    if len(found) != len(names):
        raise ValueError("in `names`, a number is given twice. Give each class its own.")
    return [Category(id_, name) for id_, name in sorted(found.items())]


def _named_splits(tree: Tree, file: str, data: dict[Any, Any]) -> dict[str | None, list[str]]:
    lowered = {str(key).lower(): value for key, value in data.items()}
    splits: dict[str | None, list[str]] = {}
    for split, names in SPLIT_NAMES.items():
        given: Any = next((lowered[name] for name in names if lowered.get(name)), [])
        for place in given if isinstance(given, list) else [given]:
            if images := _images_at(tree, file, str(lowered.get("path") or ""), str(place), split):
                splits[split] = list(dict.fromkeys([*splits.get(split, ()), *images]))
                continue
            message = f"It puts {split} at {place!r:.200}, where the dataset has no images."
            # Roboflow names all three splits, whether or not they exist.
            if split == "train" or split in map(split_of_folder, set(map(folder_of, tree.images))):
                tree.error("missing-split", file, f"{message} Fix the path.")
            elif split == "valid":
                tree.warn("missing-split", file, f"{message} Remove the line, or add them.")
    if "valid" in splits and set(splits["valid"]) == set(splits.get("train", ())):
        tree.warn("missing-split", file, "Its val is the same as its train, so that is not used.")
        del splits["valid"]
    return splits


def _images_at(tree: Tree, file: str, base: str, place: str, split: str) -> list[str]:
    """A path from another machine is tried with ever less of its start."""
    steps = posixpath.normpath(posixpath.join(base, place).replace("\\", "/")).split("/")
    for start in range(len(steps)):
        tail = "/".join(steps[start:])
        path = folded(posixpath.normpath(posixpath.join(folder_of(file), tail)))
        # Too little would take `valid/images` for another split's, or for every split's.
        if split_of_folder(place.replace("\\", "/")) and not split_of_folder(path):
            continue
        for listing in tree.by_name.get(name_of(path), ()):
            if folded(listing) == path and suffix_of(path) == ".txt":
                return _listed_images(tree, listing, split)
        prefix = "" if path == "." else f"{path}/"
        if images := [image for image in tree.images if folded(image).startswith(prefix)]:
            return images
    return []


def _listed_images(tree: Tree, listing: str, split: str) -> list[str]:
    locator, images = Locator(tree, folder_of(listing), split), []
    lines = (tree.read_text(listing, MAX_LABEL_MEGABYTES) or "").splitlines()
    for line in filter(None, map(str.strip, lines)):
        try:
            images.append(locator.find(line, listing))
        except NotFound as fault:
            tree.error(fault.code, fault.file, str(fault))
    return images


def _splits_by_folder(tree: Tree, reader: "_Labels") -> dict[str | None, list[str]]:
    """Darknet's train.txt and valid.txt where there are such, or else the folders' own names."""
    if tree.problems.errors:
        return {}
    lists = [f"{name}.txt" for names in SPLIT_NAMES.values() for name in names]
    splits: dict[str | None, list[str]] = defaultdict(list)
    for listing in (file for name in lists for file in tree.by_name.get(name, ())):
        if (split := split_of_file(listing)) and not reader.is_a_label(listing):
            splits[split] += _listed_images(tree, listing, split)
    return splits or _in_folders(tree, reader)


def _in_folders(tree: Tree, reader: "_Labels") -> dict[str | None, list[str]]:
    splits: dict[str | None, list[str]] = defaultdict(list)
    labelled = {folder_of(image) for image in tree.images if reader.file_for(image)}
    for image in tree.images:
        split = split_of_folder(folder := folder_of(image))
        if folder in labelled or split in ("train", "valid"):
            splits[split].append(image)
    return dict(splits)


def _label_stems(image: str) -> Iterator[str]:
    """Below `labels` in place of the last `images`, or beside the image."""
    steps = folded(without_suffix(image)).split("/")
    for place in reversed(range(len(steps) - 1)):
        if "images" in steps[place]:
            renamed = steps[place].replace("jpegimages", "images").replace("images", "labels")
            yield "/".join([*steps[:place], renamed, *steps[place + 1 :]])
    yield "/".join(steps)
    yield "/".join([*steps[:-1], "labels", steps[-1]])


class _Labels:
    def __init__(self, tree: Tree, categories: Sequence[Category], has_keypoints: bool) -> None:
        self._tree, self._has_keypoints = tree, has_keypoints
        self._place_of = {category.id: place for place, category in enumerate(categories)}
        self._files = {folded(without_suffix(file)): file for file in tree.ending_in(".txt")}
        self._folders: set[str] = set()

    def file_for(self, image: str) -> str | None:
        if (twin := f"{without_suffix(image)}.txt") in self._tree.stamps:
            return twin
        return next(filter(None, map(self._files.get, _label_stems(image))), None)

    def is_a_label(self, file: str) -> bool:
        return file in map(self.file_for, self._tree.images)

    def entries(self, images: Sequence[str]) -> list[Entry]:
        found = []
        for image in images:
            file = self.file_for(image)
            found.append(entry := Entry("", name_of(image), image, file or image))
            if file:
                self._folders.add(folder_of(file))
                entry.labels = self._read(file)
        parts.name_by_stem(found)
        return found

    def report_orphans(self) -> None:
        claimed = set(map(self.file_for, self._tree.images))
        for stem, file in self._files.items():
            is_other = _NOT_LABELS.fullmatch(name_of(stem)) or split_of_folder(name_of(stem))
            if folder_of(file) in self._folders and file not in claimed and not is_other:
                report = self._tree.error if self._tree.stamps[file][0] else self._tree.warn
                report("missing-image", file, "It labels no image. Restore that, or remove this.")

    def _read(self, file: str) -> list[Label]:
        labels, faults = list[Label](), 0
        lines = (self._tree.read_text(file, MAX_LABEL_MEGABYTES) or "").splitlines()
        for count, line in enumerate(lines, start=1):
            if faults == _MAX_FAULTS or len(labels) > parts.MAX_OBJECTS:
                break
            if words := line.partition("#")[0].strip("\ufeff\x1a").split():
                try:
                    labels.append(self._label(words))
                except ValueError as error:
                    faults += 1
                    self._tree.error("bad-line", file, f"Line {count}: {error}. Fix or remove it.")
        return labels

    def _label(self, words: Sequence[str]) -> Label:
        id_, *values = map(parts.number, words)
        if (place := self._place_of.get(id_)) is None:  # type: ignore[call-overload]
            raise ValueError(f"the dataset names no class {words[0]:.40}")
        # A fifth number is a confidence, or a track's id.
        if len(values) in (4, 5) or (self._has_keypoints and len(values) > 4):
            x, y, width, height = values[:4]
            return Label(place, (x - width / 2, y - height / 2, width, height))
        if len(values) >= 6 and len(values) % 2 == 0:
            return Label(place, None, [values])
        raise ValueError("this is neither `class x y width height` nor a class and a polygon")
