"""Tells the format from the files, and reads it."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from coach_pipeline.datasets.formats import coco, masks, voc, yolo
from coach_pipeline.datasets.formats.mask_files import find_masks
from coach_pipeline.datasets.formats.parts import Entry, Part
from coach_pipeline.datasets.index.folder_names import is_good_name
from coach_pipeline.datasets.index.split_names import split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of

LAYOUTS = "coach reads COCO's JSON, YOLO with its data.yaml, Pascal VOC's XML, and PNG masks."
_OTHER_TASKS = (
    "If these are all good parts, name the model, with `--model anomaly`; if their folders are "
    "classes, with `--model classifier`."
)
Found = tuple[str, Callable[[], list[Part]]]


def find_format(tree: Tree) -> Found | None:
    """Its name, and how to read it. Where a dataset has several formats, the first of these."""
    if files := coco.find_files(tree, by_name=True):
        return "coco", partial(coco.read, tree, files)
    names = yolo.find_file(tree)
    is_voc = voc.is_here(tree)
    # labelImg leaves classes.txt beside VOC's files too.
    if names and (not is_voc or len(tree.ending_in(".txt")) > len(tree.ending_in(".xml")) / 2 + 4):
        return "yolo", partial(yolo.read, tree, names)
    if is_voc:
        return "voc", partial(voc.read, tree)
    if files := coco.find_files(tree, by_name=False):
        return "coco", partial(coco.read, tree, files)
    if pairs := find_masks(tree):
        return "masks", partial(masks.read, tree, pairs)
    return None


def read_parts(tree: Tree) -> tuple[str | None, list[Part]]:
    if found := find_format(tree):
        parts = found[1]()
        _add_good_parts(tree, parts)
        return found[0], parts
    if tree.images and len(files := tree.ending_in(".json")) in (1, 2, 3):
        return "coco", coco.read(tree, files)  # To say what is wrong with them.
    tree.error("no-annotations", "", f"There are no labels here. {LAYOUTS} {_OTHER_TASKS}")
    return None, []


def _add_good_parts(tree: Tree, parts: list[Part]) -> None:
    """Images in a folder such as good/ need no labels to count as having no objects."""
    used = {folder_of(entry.file) for part in parts for entry in part.entries}
    taken = {name for folder in used for name in folder.split("/")}
    by_split = {part.split or "train": part for part in parts}
    for folder, images in groupby(tree.images, folder_of):
        is_good = any(is_good_name(name) and name not in taken for name in folder.split("/"))
        if is_good and (part := by_split.get(split_of_folder(folder) or "train")):
            part.entries += [Entry(image, image, image, image) for image in images]
