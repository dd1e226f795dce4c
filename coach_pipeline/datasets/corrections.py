"""Joins the labels in a home's label sets to those of a dataset."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress
from operator import or_
from typing import Literal

from coach_pipeline.contract.labels import CORRECTED, Annotation, LabelledImages, Sample
from coach_pipeline.datasets.checks.duplicates import find_leaks
from coach_pipeline.datasets.checks.same_part import are_same_part
from coach_pipeline.datasets.formats.table_columns import GOOD
from coach_pipeline.datasets.label_sets import ImageRecord, LabelSet, latest_records, relabelled
from coach_pipeline.datasets.options import DatasetOptions
from coach_runtime.images.masks import decode_mask, encode_mask

Target = Literal["train", "valid"]
# From an image's classes to the split that it joins. None if the task has no use for it.
SplitFor = Callable[[list[str]], Target | None]


def is_labelled_by(sets: Sequence[LabelSet]) -> bool:
    """Tell whether the sets hold all the labels of their dataset, as for a pile of photos."""
    return any(one.labels_dataset for one in sets)


def records_for_task(
    sets: Sequence[LabelSet], options: DatasetOptions, is_sorted: bool
) -> tuple[dict[str, ImageRecord], list[Sample]]:
    """Return each image's latest labels, as a class or as objects, and those that lack outlines.

    An import has its dataset's kind of labels. An answer has either kind, and so has any label of
    a pile, whose task can change.
    """
    is_pile = is_labelled_by(sets)
    records = {}
    without_outlines = []
    for sha256, record in latest_records(sets).items():
        if record.is_left_out:
            continue
        if not (record.answer or is_pile):
            records[sha256] = record
        elif is_sorted:
            records[sha256] = _as_class(record)
        elif not record.has_only_class:
            records[sha256] = record
        elif is_good(record, options):
            records[sha256] = replace(
                record, sample=replace(record.sample, annotations=()), names=()
            )
        else:
            without_outlines.append(record.sample)
    return records, without_outlines


def is_good(record: ImageRecord, options: DatasetOptions) -> bool:
    """Tell whether the labels are those of a good part."""
    names = (options.new_name(name) or name for name in record.names)
    if record.is_left_out or record.has_outlines:
        return False
    return all(map(options.is_good, names))


def as_boxes(record: ImageRecord) -> ImageRecord:
    boxes = tuple(replace(annotation, mask=None) for annotation in record.sample.annotations)
    return replace(record, sample=replace(record.sample, annotations=boxes))


def _as_class(record: ImageRecord) -> ImageRecord:
    """Give the whole image its first object's class, and one mask of all its objects."""
    sample = record.sample
    masks = [decode_mask(a.mask) for a in sample.annotations if a.mask]
    mask = encode_mask(reduce(or_, masks)) if masks else None
    whole = Annotation(0, (0, 0, sample.width, sample.height), mask=mask)
    names = record.names[:1] or (GOOD,)
    return replace(record, sample=replace(sample, annotations=(whole,)), names=names)


def class_for(name: str, classes: Sequence[str], options: DatasetOptions) -> str | None:
    """Apply `rename`, unless the name is one of the model's own, as in pre-labels."""
    return name if name in classes else options.new_name(name)


def corrected_id(sample: Sample) -> str:
    """Return the id that a corrected image has in the dataset."""
    return CORRECTED + sample.sha256


def merge(
    own: LabelledImages,
    records: Collection[ImageRecord],
    hashes: Mapping[str, str],
    options: DatasetOptions,
    split_for: SplitFor,
    given_valid: Collection[str],
) -> list[Sample]:
    """Add the images to `own`, in place of any copies that it has. New classes come last.

    Return the corrected images that are left out, as valid or test has them.
    `given_valid` has the paths that the user put in valid. coach moved the rest there from train.
    """
    hashes = {**hashes, **{one.sample.sha256: one.look for one in records}}
    in_train, in_held_out, alike = _find_copies(own, [one.sample for one in records], hashes)
    moved = {row for row, s in enumerate(_samples(own, "valid")) if s.path not in given_valid}

    added: dict[str, list[Sample]] = {"train": [], "valid": []}
    replaced: dict[str, set[int]] = {"train": set(), "valid": set()}
    left_out = []
    for row, record in enumerate(records):
        sample = record.sample
        names = [class_for(name, own.classes, options) for name in record.names]
        moved_copies = moved.intersection(in_held_out.get(row, ()))
        target = split_for([name for name in names if name])
        if target and moved_copies:
            target = "valid"
        is_leak = target == "train" and row in alike
        is_left_out = is_leak or (row in in_held_out and not moved_copies)
        # A part that is known to be faulty is never learnt as good, wherever else it lies.
        if target == "valid" or not is_left_out:
            replaced["train"].update(in_train.get(row, ()))
            replaced["valid"].update(moved_copies)
        if is_left_out:
            left_out.append(sample)
        elif target:
            own.classes += [n for n in dict.fromkeys(names) if n and n not in own.classes]
            sample = relabelled(sample, names, own.classes)
            added[target].append(replace(sample, id=corrected_id(sample)))

    for name in added.keys() & own.splits.keys():
        split = own.splits[name]
        kept = [sample for row, sample in enumerate(split.samples) if row not in replaced[name]]
        split.samples = kept + added[name]
    return left_out


def _samples(labels: LabelledImages, split: str) -> list[Sample]:
    return labels.splits[split].samples if split in labels.splits else []


def _find_copies(
    own: LabelledImages, corrected: Sequence[Sample], hashes: Mapping[str, str]
) -> tuple[dict[int, list[int]], dict[int, list[int]], set[int]]:
    """Return each row's copies in train, those in valid and test, and the rows of their parts."""
    train = _samples(own, "train")
    held_out = [*_samples(own, "valid"), *_samples(own, "test")]
    in_train = find_leaks(train, corrected, hashes)
    in_held_out = find_leaks(held_out, corrected, hashes)
    alike = {row: held_out[other] for row, other in in_held_out.alike.items()}
    pairs = ((corrected[row], other) for row, other in alike.items())
    twins = {*in_held_out.twins, *compress(alike, are_same_part(pairs, train))}
    return in_train.same, in_held_out.same, twins - in_train.same.keys()
