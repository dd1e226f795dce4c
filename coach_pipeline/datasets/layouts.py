"""Tells what kind of dataset a folder holds, without reading all of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.corrections import is_good, is_labelled_by
from coach_pipeline.datasets.formats.detect import find_format
from coach_pipeline.datasets.formats.image_labels import ImageLabels
from coach_pipeline.datasets.formats.unread import files_of_objects
from coach_pipeline.datasets.index.listing import list_files
from coach_pipeline.datasets.index.tree import Tree
from coach_pipeline.datasets.index.words import letters
from coach_pipeline.datasets.label_sets import LabelSet, latest_records
from coach_pipeline.datasets.options import DatasetOptions

_FEW_FAULTY = 20  # With fewer, and three times as many good ones, a classifier learns little.


@dataclass(frozen=True)
class Layout:
    kind: Literal["objects", "masks", "classes", "good", "sequences", "unknown"]
    reason: str


def find_layout(folder: Path, options: DatasetOptions, sets: Sequence[LabelSet] = ()) -> Layout:
    """Tell the layout. It is unknown if it could also be a detection set without its labels."""
    if is_labelled_by(sets):
        return _layout_of_pile(sets, options)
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
    if is_sorted and (layout := _mostly_good(good, faulty, labels.has_regions)):
        return layout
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


def _layout_of_pile(sets: Sequence[LabelSet], options: DatasetOptions) -> Layout:
    records = [one for one in latest_records(sets).values() if not one.is_left_out]
    faulty = [one for one in records if not is_good(one, options)]
    outlined = sum(not one.has_only_class for one in faulty)
    has_masks = 2 * outlined >= max(len(faulty), 1)
    if layout := _mostly_good(len(records) - len(faulty), len(faulty), has_masks):
        return layout
    if has_masks:
        return Layout("masks", f"{outlined} faulty parts have outlines")
    return Layout("classes", f"{len(faulty)} of {len(records)} parts are faulty")


def _mostly_good(good: int, faulty: int, has_masks: bool) -> Layout | None:
    # A detector would need more outlines than that, however few the good parts are.
    enough_good = faulty if has_masks else 3 * faulty
    if faulty >= _FEW_FAULTY or good < max(enough_good, 1):
        return None
    few = f"only {faulty} faulty" if faulty else "no faulty ones"
    return Layout("good", f"the dataset has {good} good parts to train on, and {few}")


def _lacks_most_masks(labels: ImageLabels) -> bool:
    """Tell whether under half of the parts that are known to be faulty have a mask."""
    faulty = [i for i in labels.images if labels.classes[i] and not labels.is_good_unless_marked(i)]
    return 2 * sum(map(labels.has_marks, faulty)) < len(faulty)
