"""Which images and labels differ between two runs."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.vision.labels import LabelledImages


class _Image(NamedTuple):
    split: str
    file: str
    sha256: str
    labels: Counter[tuple[str, str]]  # Each one's class, and a hash of its shape.


def data_changes(before: Run, after: Run) -> list[dict[str, Any]] | None:
    """One for each image that differs. None unless both runs list labelled images."""
    try:
        old, new = (list(_images(run)) for run in (before, after))
    except ModelError:
        return None
    changes = []
    # An image is known by its content, and failing that by its name.
    for key in (("sha256", "split", "file"), ("sha256",), ("split", "file")):
        waiting, unmatched = dict[object, list[_Image]](), []
        for image in old:
            waiting.setdefault(tuple(getattr(image, part) for part in key), []).append(image)
        for image in new:
            if twins := waiting.get(tuple(getattr(image, part) for part in key)):
                changes += _between(twins.pop(0), image)
            else:
                unmatched.append(image)
        old, new = [image for images in waiting.values() for image in images], unmatched
    changes += [_change("added", image, image.labels, Counter()) for image in new]
    return changes + [_change("removed", image, Counter(), image.labels) for image in old]


def _images(run: Run) -> Iterator[_Image]:
    listed = LabelledImages.read(run.folder / files.DATASET)
    for name, split in listed.splits.items():
        for sample in split.samples:
            labels = Counter(
                (listed.classes[a.label], json_sha256([a.box_xywh, a.crowd, a.mask]))
                for a in sample.annotations
            )
            yield _Image(name, sample.file_name, sample.sha256, labels)


def _between(old: _Image, new: _Image) -> list[dict[str, Any]]:
    kinds = {
        "replaced": old.sha256 != new.sha256,
        f"moved from {old.split}": old.split != new.split,
        "relabelled": old.labels != new.labels,
    }
    if not (kind := " and ".join(name for name, holds in kinds.items() if holds)):
        return []
    return [_change(kind, new, new.labels - old.labels, old.labels - new.labels)]


def _change(
    kind: str, image: _Image, added: Counter[tuple[str, str]], removed: Counter[tuple[str, str]]
) -> dict[str, Any]:
    def by_class(labels: Counter[tuple[str, str]]) -> dict[str, int]:
        return dict(Counter(name for name, _ in labels.elements()))

    place = {"change": kind, "split": image.split, "file": image.file}
    return place | {"labels_added": by_class(added), "labels_removed": by_class(removed)}
