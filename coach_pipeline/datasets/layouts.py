"""Tells what kind of dataset a folder holds, from the names of its files."""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.formats.detect import find_format
from coach_pipeline.datasets.formats.masks import find_masks
from coach_pipeline.datasets.index.listing import list_files
from coach_pipeline.datasets.index.names import (
    IMAGE_FOLDERS,
    class_folders,
    is_good_name,
    split_of_folder,
)
from coach_pipeline.datasets.index.tree import Tree, folded, folder_of, name_of, without_suffix
from coach_pipeline.datasets.options import DatasetOptions

_FEW_FAULTY = 20  # With fewer, and three times as many good ones, a classifier learns little.


@dataclass(frozen=True)
class Layout:
    kind: Literal["objects", "masks", "classes", "good", "sequences", "unknown"]
    reason: str


def find_layout(folder: Path, options: DatasetOptions) -> Layout:
    """Tell the layout. It is unknown if it could also be a detection set without its labels."""
    tree = Tree(folder, list_files(folder), Problems())
    found = find_format(tree)
    if found and found[0] != "masks":
        return Layout("objects", "the dataset has labelled objects")
    if not tree.images and tree.ending_in(".jsonl"):
        return Layout("sequences", "the dataset holds token sequences")
    masks = find_masks(tree) if found else {}
    images = [image for image in tree.images if image not in masks]
    good_classes = options.good_classes
    classes = {f: options.new_name(n) for f, n in class_folders(images, good_classes).items()}
    folders = {folder: name for folder, name in classes.items() if name is not None}
    trained = Counter(
        folders[folder]
        for folder in map(folder_of, images)
        if folder in folders and split_of_folder(folder) in ("train", None)
    )
    good = sum(count for name, count in trained.items() if is_good_name(name, good_classes))
    faulty = trained.total() - good
    names = set(folders.values()) - {""}
    is_sorted = not _has_stray_labels(tree) and trained[""] <= trained.total() / 10
    if is_sorted and good and faulty < _FEW_FAULTY and good >= 3 * faulty:
        few = f"only {faulty} faulty" if faulty else "no faulty ones"
        return Layout("good", f"the dataset has {good} good parts to train on, and {few}")
    if found:
        return Layout("masks", "the dataset has masks")
    # Folders such as day1 and day2, or images and extra, are no classes.
    words = {re.sub(r"[\W\d_]", "", folded(name)) for name in names}
    if is_sorted and len(words) > 1 and (good or words.isdisjoint(IMAGE_FOLDERS)):
        return Layout("classes", f"the dataset is sorted into {len(names)} class folders")
    return Layout("unknown", "the dataset has no labels")


def _has_stray_labels(tree: Tree) -> bool:
    stems = {without_suffix(name_of(image)) for image in tree.images}
    labels = tree.ending_in(".txt", ".xml", ".json")
    return any(without_suffix(name_of(file)) in stems for file in labels)
