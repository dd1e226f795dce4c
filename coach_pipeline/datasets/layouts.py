"""Tells what kind of dataset a folder holds, without reading all of it."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.formats.detect import find_format
from coach_pipeline.datasets.formats.image_labels import ImageLabels
from coach_pipeline.datasets.formats.unread import files_of_objects
from coach_pipeline.datasets.index.listing import list_files
from coach_pipeline.datasets.index.tree import Tree
from coach_pipeline.datasets.index.words import letters
from coach_pipeline.datasets.options import DatasetOptions

_FEW_FAULTY = 20  # With fewer, and three times as many good ones, a classifier learns little.


@dataclass(frozen=True)
class Layout:
    kind: Literal["objects", "masks", "classes", "good", "sequences", "unknown"]
    reason: str


def find_layout(folder: Path, options: DatasetOptions) -> Layout:
    """Tell the layout. It is unknown if it could also be a detection set without its labels."""
    tree = Tree(folder, options.without_excluded(list_files(folder)), Problems())
    if find_format(tree):
        return Layout("objects", "the dataset has labelled objects")
    if not tree.images and tree.ending_in(".jsonl"):
        return Layout("sequences", "the dataset holds token sequences")
    labels = ImageLabels(tree, options)
    new_names = {name: options.new_name(name) for name in set(labels.classes.values())}
    classes = {image: new_names[name] for image, name in labels.classes.items()}
    trained = Counter(
        name
        for image, name in classes.items()
        if name is not None and labels.split_of(image) in ("train", None)
    )
    if labels.has_class_rows:  # An image that a table leaves out is only unlabelled.
        del trained[""]
    good = sum(count for name, count in trained.items() if options.is_good(name))
    faulty = trained.total() - good
    is_sorted = not files_of_objects(tree) and trained[""] <= trained.total() / 10
    # A detector would need more outlines than that, however few the good parts are.
    enough_good = faulty if labels.has_regions else 3 * faulty
    if is_sorted and faulty < _FEW_FAULTY and good >= max(enough_good, 1):
        few = f"only {faulty} faulty" if faulty else "no faulty ones"
        return Layout("good", f"the dataset has {good} good parts to train on, and {few}")
    if labels.has_regions and not (is_sorted and _lacks_most_masks(labels)):
        return Layout("masks", "the dataset has masks")
    names = set(filter(None, new_names.values()))
    # Folders such as 0 and 1, or type1 and type2, need not be classes.
    are_classes = good or labels.has_class_rows or len(set(map(letters, names))) > 1
    if is_sorted and are_classes and len(names) > 1:
        return Layout("classes", f"the dataset is sorted into {len(names)} classes")
    if good and labels.doubts():
        return Layout("good", "the dataset has good parts")
    return Layout("unknown", "the dataset has no labels")


def _lacks_most_masks(labels: ImageLabels) -> bool:
    """Tell whether under half of the parts that are known to be faulty have a mask."""
    faulty = [i for i in labels.images if labels.classes[i] and not labels.is_good_unless_marked(i)]
    return 2 * sum(map(labels.has_marks, faulty)) < len(faulty)
