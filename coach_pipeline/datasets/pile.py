"""A pile: a dataset whose photos have no labels but the answers that `coach sort` has saved."""

from collections.abc import Callable, Mapping, Sequence

from coach_pipeline.contract.events import Event
from coach_pipeline.datasets.corrections import corrected_id
from coach_pipeline.datasets.formats.detect import find_format
from coach_pipeline.datasets.formats.image_labels import ImageLabels
from coach_pipeline.datasets.formats.parts import Category, Entry, Label, Part
from coach_pipeline.datasets.index.image_facts import inspect_images
from coach_pipeline.datasets.index.tree import Tree
from coach_pipeline.datasets.label_sets import ImageRecord
from coach_pipeline.datasets.options import DatasetOptions

FORMAT = "coach sort"
_LOOSE_SHARE = 0.1  # Of the images, that may lie outside the class folders of a sorted dataset.


def has_own_labels(tree: Tree, options: DatasetOptions) -> bool:
    """Tell whether files label the images, or folders say which are good."""
    tree = tree.silent()
    if find_format(tree):
        return True
    labels = ImageLabels(tree, options)
    if labels.has_regions or labels.has_class_rows:
        return True
    loose = [image for image, name in labels.classes.items() if not name]
    has_good = any(map(labels.is_called_good, labels.images))
    return has_good and len(loose) <= _LOOSE_SHARE * len(labels.images)


def read_pile(
    tree: Tree, records: Mapping[str, ImageRecord], report: Callable[[Event], None]
) -> Part:
    """Label the photos that have a record. Each is found by its content, whatever its name."""
    facts = inspect_images(tree.silent(), tree.images, report)
    files = {facts[file].sha256: file for file in reversed(tree.images) if file in facts}
    found = {file: records[sha256] for sha256, file in files.items() if sha256 in records}
    names = sorted({name for record in found.values() for name in record.names})
    entries = [_entry(file, found[file], names) for file in sorted(found)]

    if unreadable := [file for file in tree.images if file not in facts]:
        message = f"{len(unreadable):,} photo(s) such as this cannot be read, and are left out."
        tree.warn("corrupt-image", unreadable[0], message)
    if unused := sorted(set(files.values()) - found.keys()):
        message = (
            f"{len(unused):,} photo(s) such as this are not used, as they were left out or lack "
            "an answer. Go on with `coach sort`."
        )
        tree.warn("unlisted-images", unused[0], message)
    own = (one.sample for one in records.values() if one.label_set.labels_dataset)
    if gone := [sample.file_name for sample in own if sample.sha256 not in files]:
        message = f"{len(gone):,} sorted photo(s) such as this are gone or changed, and not used."
        tree.warn("missing-image", gone[0], message)
    categories = [Category(place + 1, name) for place, name in enumerate(names)]
    return Part(None, "", categories, entries, has_own_ids=False)


def _entry(file: str, record: ImageRecord, names: Sequence[str]) -> Entry:
    sample = record.sample
    labels = [
        Label(names.index(name), annotation.box_xywh, annotation.mask, annotation.crowd)
        for annotation, name in zip(sample.annotations, record.names, strict=True)
    ]
    # Training doubts a model's label, and leaves out a good part that looks faulty.
    is_by_model = record.label_set.labelled_by == "model"
    return Entry(file if is_by_model else corrected_id(sample), file, file, file, labels=labels)
