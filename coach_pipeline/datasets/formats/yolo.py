"""YOLO: a text file of boxes or polygons for each image, and data.yaml or a list of names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from coach_pipeline.datasets.formats.locate import Locator, NotFound
from coach_pipeline.datasets.formats.parts import Part
from coach_pipeline.datasets.formats.yaml_text import parse_yaml
from coach_pipeline.datasets.formats.yolo_classes import ClassLists, categories_of, name_lists
from coach_pipeline.datasets.formats.yolo_labels import MAX_LABEL_MEGABYTES, LabelFiles
from coach_pipeline.datasets.index.names import SPLIT_NAMES, split_of_file, split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    name_of,
    suffix_of,
)

MAX_YAML_MEGABYTES = 1
_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")


def find_files(tree: Tree) -> list[str]:
    """The outermost file that names the classes. Of exports that lie side by side, each one's."""
    yamls = [file for file in tree.ending_in(".yaml", ".yml") if name_of(file) != "coach.yaml"]
    usual = [file for file in yamls if name_of(file).lower() in _USUAL_YAML]
    if usual := usual or [file for file in yamls[:50] if _has_names(tree, file)]:
        depth = min(file.count("/") for file in usual)
        return sorted({folder_of(f): f for f in usual[::-1] if f.count("/") == depth}.values())
    darknet = [file for file in tree.ending_in(".data")[:50] if _darknet_names(tree, file)]
    return sorted(darknet or name_lists(tree), key=lambda file: file.count("/"))[:1]


def _darknet_names(tree: Tree, file: str) -> str | None:
    named = _darknet_settings(tree, file).get("names", "").replace("\\", "/")
    return min(tree.by_name.get(folded(name_of(named)), ()), key=len, default=None)


def _darknet_settings(tree: Tree, file: str) -> dict[str, str]:
    lines = tree.start_of(file).decode("utf-8-sig", "replace").splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in lines)}


def _has_names(tree: Tree, file: str) -> bool:
    if not 0 < tree.stamps[file][0] <= MAX_YAML_MEGABYTES * 10**6:
        return False
    return bool(re.search(rb"(^|\W)names\W*:", tree.start_of(file, MAX_YAML_MEGABYTES * 10**6)))


def read(tree: Tree, files: Sequence[str]) -> list[Part]:
    if len(files) == 1:
        return _read_export(tree, files[0])
    owns = ([f for f in tree.stamps if f.startswith(f"{folder_of(file)}/")] for file in files)
    return [
        part
        for own, file in zip(owns, files, strict=True)
        for part in _read_export(tree.only(own), file)
    ]


def _read_export(tree: Tree, file: str) -> list[Part]:
    data: Any = {}
    try:
        if suffix_of(file) in (".yaml", ".yml"):
            if (text := tree.read_text(file, MAX_YAML_MEGABYTES)) is None:
                return []
            classes = ClassLists(tree, file, categories_of(data := parse_yaml(text)))
        else:
            classes = ClassLists(
                tree, (suffix_of(file) == ".data" and _darknet_names(tree, file)) or file
            )
    except ValueError as error:
        tree.error("not-yolo", file, f"{str(error)[0].upper()}{str(error)[1:]}")
    if tree.problems.errors:
        return []
    if suffix_of(file) == ".data":  # Its lists may not have been exported.
        named = _darknet_settings(tree, file).items()
        data = {key: path for key, path in named if folded(name_of(path)) in tree.by_name}
    reader = LabelFiles(tree, classes)
    splits = _named_splits(tree, file, data) or _splits_by_folder(tree, reader)
    taken = {image for images in splits.values() for image in images}
    for split, images in _in_folders(tree, reader).items():  # One that data.yaml does not name.
        is_labelled = any(map(reader.file_for, images))
        if split and split not in splits and is_labelled and taken.isdisjoint(images):
            splits[split] = images
    entries = {split: reader.entries(images) for split, images in splits.items()}
    reader.read_labels([e for some in entries.values() for e in some], "kpt_shape" in data)
    reader.report_orphans()
    return [Part(s, file, classes.categories, e, is_normalised=True) for s, e in entries.items()]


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


def _splits_by_folder(tree: Tree, reader: LabelFiles) -> dict[str | None, list[str]]:
    """Darknet's train.txt and valid.txt where there are such, or else the folders' own names."""
    if tree.problems.errors:
        return {}
    lists = [f"{name}.txt" for names in SPLIT_NAMES.values() for name in names]
    splits: dict[str | None, list[str]] = defaultdict(list)
    for listing in (file for name in lists for file in tree.by_name.get(name, ())):
        if (split := split_of_file(listing)) and not reader.is_a_label(listing):
            splits[split] += _listed_images(tree, listing, split)
    return splits or _in_folders(tree, reader)


def _in_folders(tree: Tree, reader: LabelFiles) -> dict[str | None, list[str]]:
    splits: dict[str | None, list[str]] = defaultdict(list)
    labelled = {folder_of(image) for image in tree.images if reader.file_for(image)}
    for image in tree.images:
        split = split_of_folder(folder := folder_of(image))
        if folder in labelled or split in ("train", "valid"):
            splits[split].append(image)
    return dict(splits)
