"""Joins corrected labels to a dataset's own. A valid or test split that the user made stays."""

import base64
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from coach_pipeline.contract.labels import CORRECTED, LabelledImages, Sample
from coach_pipeline.datasets.checks import similarity
from coach_pipeline.datasets.checks.leaks import Leaks, find_leaks
from coach_pipeline.datasets.corrections import LabelSet
from coach_pipeline.datasets.options import DatasetOptions

_FIXED_CAMERA = 0.25  # With this share of held-out images like one in train, likeness is no sign.

Hashes = Mapping[str, bytes]  # Perceptual, by SHA-256.
Target = Literal["train", "valid"]
# From an image's classes to the split that it joins. None if the task has no use for it.
SplitFor = Callable[[list[str]], Target | None]


def class_for(name: str, classes: Sequence[str], options: DatasetOptions) -> str | None:
    """Pre-labels have the model's names, which `rename` has been applied to already."""
    return name if name in classes else options.new_name(name)


def hashes_in(sets: Sequence[LabelSet]) -> dict[str, bytes]:
    pairs = (pair for one in sets for pair in zip(one.samples, one.hashes, strict=True))
    return {sample.sha256: base64.b64decode(look) for sample, look in pairs}


def corrected_id(sample: Sample) -> str:
    """Return the id that a corrected image has in the dataset."""
    return CORRECTED + sample.sha256


@dataclass(frozen=True)
class Merged:
    train: list[Sample]
    valid: list[Sample]
    new_classes: list[str]  # Their labels follow the dataset's own.
    held_out: list[Sample]  # Left out, as valid or test has them.


@dataclass
class _Copies:
    """Where the dataset has a corrected image already."""

    train: list[int] = field(default_factory=list)  # Rows of train.
    moved: list[int] = field(default_factory=list)  # Rows of valid that coach took from train.
    is_held_out: bool = False  # In the user's own valid or test.
    resembles_held_out: bool = False


def merge(
    own: LabelledImages,
    sets: Sequence[LabelSet],
    hashes: Hashes,
    options: DatasetOptions,
    split_for: SplitFor,
    given_valid: Collection[str],
) -> Merged:
    """Give each image the labels of the last set that holds it.

    `given_valid` has the paths that the user put in valid. coach moved the rest there from train.
    """
    latest = dict[str, tuple[Sample, list[str | None]]]()
    for one in sets:
        names = [class_for(name, own.classes, options) for name in one.classes]
        latest |= {s.sha256: (s, [names[a.label] for a in s.annotations]) for s in one.samples}
    corrected = [sample for sample, _ in latest.values()]
    found = _find_copies(own, corrected, {**hashes, **hashes_in(sets)}, given_valid)

    classes = list(own.classes)
    added: dict[Target, list[Sample]] = {"train": [], "valid": []}
    replaced: dict[Target, set[int]] = {"train": set(), "valid": set()}
    held_out = []
    for (sample, names), copies in zip(latest.values(), found, strict=True):
        target = split_for([name for name in names if name])
        if target and copies.moved:
            target = "valid"
        is_leak = target == "train" and copies.resembles_held_out
        is_left_out = is_leak or (copies.is_held_out and not copies.moved)
        # A part that is known to be faulty is never learnt as good, wherever else it lies.
        if target == "valid" or not is_left_out:
            replaced["train"].update(copies.train)
            replaced["valid"].update(copies.moved)
        if is_left_out:
            held_out.append(sample)
        elif target:
            classes += [name for name in dict.fromkeys(names) if name and name not in classes]
            added[target].append(_relabelled(sample, names, classes))

    def samples_of(split: Target) -> list[Sample]:
        rows = enumerate(_samples(own, split))
        return [sample for row, sample in rows if row not in replaced[split]] + added[split]

    return Merged(samples_of("train"), samples_of("valid"), classes[len(own.classes) :], held_out)


def _samples(labels: LabelledImages, split: str) -> list[Sample]:
    return labels.splits[split].samples if split in labels.splits else []


def _relabelled(sample: Sample, names: Sequence[str | None], classes: Sequence[str]) -> Sample:
    pairs = zip(sample.annotations, names, strict=True)
    annotations = tuple(replace(a, label=classes.index(name)) for a, name in pairs if name)
    return replace(sample, id=corrected_id(sample), annotations=annotations)


def _find_copies(
    own: LabelledImages, corrected: Sequence[Sample], hashes: Hashes, given_valid: Collection[str]
) -> list[_Copies]:
    """Return the copies of each corrected image."""

    def leaks(among: Sequence[Sample], wanted: Sequence[Sample]) -> Leaks:
        return find_leaks(
            among, wanted, lambda samples: similarity.stack([hashes[s.sha256] for s in samples])
        )

    train = _samples(own, "train")
    valid = _samples(own, "valid")
    held_out = [*valid, *_samples(own, "test")]
    moved = {row for row, sample in enumerate(valid) if sample.path not in given_valid}
    in_train = leaks(train, corrected)
    in_held_out = leaks(held_out, corrected)

    found = [_Copies(train=in_train.same.get(row, [])) for row in range(len(corrected))]
    for row, others in in_held_out.same.items():
        found[row].moved = [other for other in others if other in moved]
        found[row].is_held_out = not moved.issuperset(others)
    alike = in_held_out.alike.keys() - in_train.same.keys()
    if alike and len(leaks(train, held_out).alike) < _FIXED_CAMERA * len(held_out):
        for row in alike:
            found[row].resembles_held_out = True
    return found
