"""Tells the format from the files, and reads it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

from coach_pipeline.datasets.formats import coco, cvat, labelme, masks, voc, yolo
from coach_pipeline.datasets.formats.mask_files import find_masks
from coach_pipeline.datasets.formats.parts import Entry, Part, labelled_files
from coach_pipeline.datasets.formats.unread import find_unread
from coach_pipeline.datasets.index.names import is_good_name, is_in_good_folder, split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folder_of,
    name_of,
    spread,
    stem_of,
    without_suffix,
)

LAYOUTS = (
    "coach reads COCO's JSON, YOLO with its data.yaml, Pascal VOC's XML, labelme's JSON, CVAT's "
    "XML, and PNG masks."
)
_OTHER_TASKS = (
    "If these are all good parts, name the model, with `--model anomaly`; if their folders are "
    "classes, with `--model classifier`."
)
_ONE_FOR_EACH_IMAGE = {"voc": (".xml", voc), "labelme": (".json", labelme)}
Found = tuple[str, Callable[[], list[Part]]]


def find_format(tree: Tree) -> Found | None:
    """Its name, and how to read it. Where a dataset has several formats, the first of these."""
    return next(_formats(tree), None)


def _formats(tree: Tree) -> Iterator[Found]:
    if files := coco.find_files(tree, by_name=True):
        yield "coco", partial(coco.read, tree, files)
    names = yolo.find_files(tree)
    each = {name: one for name, one in _ONE_FOR_EACH_IMAGE.items() if one[1].is_here(tree)}
    others = len(tree.ending_in(*(suffix for suffix, _ in each.values())))
    tasks = cvat.find_files(tree)
    # Labelling tools leave a list of classes beside their own files too.
    if names and (not (each or tasks) or len(tree.ending_in(".txt")) > others / 2 + 4):
        yield "yolo", partial(yolo.read, tree, names)
    for name, (_, module) in each.items():
        yield name, partial(module.read, tree)
    if tasks:
        yield "cvat", partial(cvat.read, tree, tasks)
    if not files and (files := coco.find_files(tree, by_name=False)):
        yield "coco", partial(coco.read, tree, files)
    if pairs := find_masks(tree):
        yield "masks", partial(masks.read, tree, pairs)


def read_parts(tree: Tree) -> tuple[str | None, list[Part]]:
    name, parts = None, list[Part]()
    if found := find_format(tree):
        name, parts = found[0], found[1]()
        if not tree.problems.errors:
            name = "+".join(_add_other_formats(tree, name, parts))
        _add_good_parts(tree, parts)
    has_objects = any(entry.labels for part in parts for entry in part.entries)
    if not has_objects and (unread := find_unread(tree)):
        tree.error("unread-format", *unread)
    elif not found and tree.images and len(files := tree.ending_in(".json")) in (1, 2, 3):
        return "coco", coco.read(tree, files)  # To say what is wrong with them.
    elif not found:
        tree.error("no-annotations", "", f"There are no labels here. {LAYOUTS} {_OTHER_TASKS}")
    return name, parts


def _add_other_formats(tree: Tree, first: str, parts: list[Part]) -> list[str]:
    """For the images that the first format has no labels for. Returns those that it read."""
    names = [first]
    for name, (suffix, module) in _ONE_FOR_EACH_IMAGE.items():
        if name == first or not (unread := set(tree.ending_in(suffix)) - tree.opened):
            continue
        rest = _unlabelled(tree, parts)
        stems, twins = set(map(stem_of, rest)), set(map(without_suffix, {*tree.images} - {*rest}))
        files = sorted(f for f in unread if stem_of(f) in stems and without_suffix(f) not in twins)
        if module.is_here(own := tree.only([*rest, *files])):
            _merge(parts, module.read(own))
            message = f"Files such as this are read as {name}, beside the {first} labels."
            tree.warn("two-formats", files[0], message)
            names.append(name)
    if rest := [image for image in _unlabelled(tree, parts) if not is_in_good_folder(image)]:
        _refuse_unread_labels(tree, first, rest)
    return names


def _unlabelled(tree: Tree, parts: list[Part]) -> list[str]:
    covered = labelled_files(parts)
    return [image for image in tree.images if image not in covered]


def _merge(parts: list[Part], added: list[Part]) -> None:
    taken = {entry.file for part in added for entry in part.entries}
    for part in parts:
        part.entries = [entry for entry in part.entries if entry.file not in taken]
    if any(part.split == "train" for part in parts):
        added = [replace(part, split=part.split or "train") for part in added]
    parts += added


def _refuse_unread_labels(tree: Tree, first: str, images: list[str]) -> None:
    """Those of a second format that names any of the images which the first leaves out."""
    rest = tree.only(tree.stamps.keys() - tree.opened)
    files = [*cvat.find_files(rest), *(coco.find_files(rest, False) if first != "coco" else ())]
    names = [name_of(image).encode(errors="ignore") for image in spread(images, 20)]
    files = [f for f in files if any(map(tree.start_of(f, 1 << 26).__contains__, names))]
    if first != "yolo" and _has_text_labels(rest, images):
        files += yolo.find_files(rest)
    if files:
        message = (
            f"The dataset has two formats. The {first} labels are read, and leave out "
            f"{len(images):,} image(s), such as {name_of(images[0])!r}. These labels are not read. "
            "Convert one format to the other."
        )
        tree.error("two-formats", files[0], message)


def _has_text_labels(tree: Tree, images: list[str]) -> bool:
    return not set(map(stem_of, tree.ending_in(".txt"))).isdisjoint(map(stem_of, images))


def _add_good_parts(tree: Tree, parts: list[Part]) -> None:
    """Images in a folder such as good/ need no labels to count as having no objects."""
    used = {folder_of(entry.file) for part in parts for entry in part.entries}
    taken = {name for folder in used for name in folder.split("/")}
    by_split = {part.split or "train": part for part in parts}
    for folder, images in groupby(tree.images, folder_of):
        is_good = any(is_good_name(name) and name not in taken for name in folder.split("/"))
        if is_good and (part := by_split.get(split_of_folder(folder) or "train")):
            part.entries += [Entry(image, image, image, image) for image in images]
