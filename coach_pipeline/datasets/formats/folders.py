"""Labels as one class for each image, which is kept as a box over all of it."""

from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from coach_pipeline.datasets.formats import masks
from coach_pipeline.datasets.formats.image_labels import ImageLabels
from coach_pipeline.datasets.formats.parts import Category, Entry, Label, Part
from coach_pipeline.datasets.formats.table_columns import GOOD
from coach_pipeline.datasets.index.tree import Tree
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.text import class_name
from coach_runtime.images.masks import Rle, encode_mask

_WHOLE = (0.0, 0.0, 1.0, 1.0)


class Sorted(NamedTuple):
    entry: Entry
    class_name: str
    split: str | None = None
    mask: Rle | None = None


def read(tree: Tree, labels: ImageLabels, options: DatasetOptions) -> list[Part]:
    """Label the images. With no label of any kind, all are good."""
    reader = masks.MaskReader(tree, labels)
    is_plain = not (any(labels.classes.values()) or labels.has_regions)
    found = []
    for image in labels.images:
        entry = Entry(image, image, image, image)
        marked = [where for _, where in reader.regions(entry)]
        name = labels.classes[image]
        if not name and marked:
            name = masks.DEFAULT_CLASS
        elif not name and (
            is_plain or labels.has_marks(image) or labels.is_good_unless_marked(image)
        ):
            name = GOOD
        elif marked and options.is_good(options.new_name(name) or ""):
            message = (
                f"It marks a defect in {image}, which is in the class {name}. Move that image, or "
                "if these masks show no defects, list them under `exclude`."
            )
            tree.error("conflicting-classes", entry.origin, message)
        if name:
            mask = encode_mask(reduce(or_, marked)) if marked else None
            found.append(Sorted(entry, name, labels.split_of(image), mask))
    masks.report_unmarked(tree, labels)
    ignored = {name for name in {one.class_name for one in found} if not options.new_name(name)}
    tree.opened.update(one.entry.file for one in found if one.class_name in ignored)
    return as_parts(tree, found, ignored)


def as_parts(tree: Tree, images: Sequence[Sorted], ignored: set[str]) -> list[Part]:
    """Return a part for each split. An ignored class is among the categories, with no images."""
    try:
        names = {name: class_name(name) for name in {image.class_name for image in images}}
    except ValueError as error:
        tree.error("not-a-class", "", f"{error}. Rename that folder.")
        return []
    places = {name: place for place, name in enumerate(sorted(set(names.values())))}
    entries = defaultdict[str | None, list[Entry]](list)
    for entry, name, split, mask in images:
        if name not in ignored:
            entry.labels = [Label(places[names[name]], _WHOLE, mask)]
            entries[split].append(entry)
    categories = [Category(place + 1, name) for name, place in places.items()]
    return [
        Part(split, split or "", categories, own, is_normalised=True, has_own_ids=False)
        for split, own in entries.items()
    ]
