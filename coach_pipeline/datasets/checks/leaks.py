"""Pictures that a model would be both trained and scored on."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from coach_pipeline.datasets.checks.similarity import PerceptualHashes, find_near_duplicates
from coach_pipeline.vision.labels import Sample

_ROBOFLOW_NAME = re.compile(r"([^/\\]+)\.rf\.[0-9a-zA-Z]{20,}\.\w+$")
_PERHAPS_THE_SAME = 0.98


def source_of(sample: Sample) -> str | None:
    """Roboflow names each augmented copy after the picture that it was made from."""
    match = _ROBOFLOW_NAME.search(sample.file_name) if ".rf." in sample.file_name else None
    return match[1] if match else None


@dataclass
class Leaks:
    """From a held-out row to one of train's."""

    same: dict[int, int] = field(default_factory=dict)
    alike: dict[int, int] = field(default_factory=dict)


def find_leaks(
    train: Sequence[Sample],
    held_out: Sequence[Sample],
    hashes: Callable[[Sequence[Sample]], PerceptualHashes],
) -> Leaks:
    leaks = Leaks()
    by_file = {sample.sha256: row for row, sample in enumerate(train)}
    by_source = {source_of(sample): row for row, sample in enumerate(train)}
    nearest: dict[int, tuple[float, int]] = {}
    for row, other, similarity in find_near_duplicates(hashes(held_out), hashes(train)):
        nearest[row] = max(nearest.get(row, (0, 0)), (similarity, other))
    for row, sample in enumerate(held_out):
        similarity, other = nearest.get(row, (0, 0))
        if sample.sha256 in by_file:
            leaks.same[row] = by_file[sample.sha256]
        elif similarity >= _PERHAPS_THE_SAME and _have_the_same_pixels(sample, train[other]):
            leaks.same[row] = other
        elif similarity:
            leaks.alike[row] = other
        elif (source := source_of(sample)) and source in by_source:
            leaks.alike[row] = by_source[source]
    return leaks


def _have_the_same_pixels(one: Sample, other: Sample) -> bool:
    """As after a change of format, or of metadata."""
    if (one.width, one.height) != (other.width, other.height):
        return False
    return one.open().tobytes() == other.open().tobytes()
