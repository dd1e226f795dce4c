"""Joins corrected labels to a dataset's own. They go to train, and nowhere else."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from coach_pipeline.datasets.checks import similarity
from coach_pipeline.datasets.checks.leaks import find_leaks
from coach_pipeline.datasets.corrections import LabelSet
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.vision.labels import LabelledImages, Sample

_FIXED_CAMERA = 0.25  # With this share of held-out images like one in train, likeness is no sign.

Hashes = Mapping[str, bytes]  # Perceptual, by SHA-256.


def class_for(name: str, classes: Sequence[str], options: DatasetOptions) -> str | None:
    """Pre-labels have the model's names, which `rename` has been applied to already."""
    return name if name in classes else options.new_name(name)


def hashes_in(sets: Sequence[LabelSet]) -> dict[str, bytes]:
    pairs = (pair for one in sets for pair in zip(one.samples, one.hashes, strict=True))
    return {sample.sha256: base64.b64decode(look) for sample, look in pairs}


def find_copies(
    own: LabelledImages, corrected: Sequence[Sample], hashes: Hashes
) -> tuple[set[int], set[int]]:
    """The rows of `corrected` that valid or test has too, and the rows of train it replaces."""

    def hashes_of(samples: Sequence[Sample]) -> similarity.PerceptualHashes:
        return similarity.stack([hashes[sample.sha256] for sample in samples])

    train = own.splits["train"].samples
    held_out = [s for name, split in own.splits.items() if name != "train" for s in split.samples]
    leaks, in_train = (find_leaks(them, corrected, hashes_of) for them in (held_out, train))
    leaked = set(leaks.same)
    if alike := leaks.alike.keys() - in_train.same.keys():
        alike_anyway = find_leaks(train, held_out, hashes_of).alike
        leaked |= alike if len(alike_anyway) < _FIXED_CAMERA * len(held_out) else set()
    return leaked, {n for row, copies in in_train.same.items() if row not in leaked for n in copies}


@dataclass(frozen=True)
class Merged:
    train: list[Sample]
    new_classes: list[str]  # Their labels follow the dataset's own.
    held_out: list[Sample]  # Left out, as valid or test has them.


def merge(
    own: LabelledImages,
    sets: Sequence[LabelSet],
    hashes: Hashes,
    options: DatasetOptions,
    is_wanted: Callable[[list[str]], bool],
) -> Merged:
    """An image has the labels of the last set that holds it. `is_wanted` gets its classes."""
    latest = dict[str, tuple[Sample, list[str | None]]]()
    for one in sets:
        names = [class_for(name, own.classes, options) for name in one.classes]
        latest |= {s.sha256: (s, [names[a.label] for a in s.annotations]) for s in one.samples}
    corrected = [sample for sample, _ in latest.values()]
    leaked, replaced = find_copies(own, corrected, {**hashes, **hashes_in(sets)})
    train = [s for row, s in enumerate(own.splits["train"].samples) if row not in replaced]
    classes = list(own.classes)
    for row, (sample, names) in enumerate(latest.values()):
        if row in leaked or not is_wanted([name for name in names if name]):
            continue
        classes += [name for name in dict.fromkeys(names) if name and name not in classes]
        pairs = zip(sample.annotations, names, strict=True)
        annotations = tuple(replace(a, label=classes.index(name)) for a, name in pairs if name)
        train.append(replace(sample, id=f"corrected/{sample.sha256}", annotations=annotations))
    return Merged(train, classes[len(own.classes) :], [corrected[row] for row in sorted(leaked)])
