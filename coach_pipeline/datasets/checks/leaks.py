"""Pictures that a model would be both trained and scored on."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from coach_pipeline.contract.labels import Sample
from coach_pipeline.datasets.checks.similarity import (
    PerceptualHashes,
    find_near_duplicates,
    resembling,
)

_ROBOFLOW_NAME = re.compile(r"([^/\\]+)\.rf\.[0-9a-zA-Z]{20,}\.\w+$")
_PERHAPS_THE_SAME = 0.98


def source_of(sample: Sample) -> str | None:
    """Roboflow names each augmented copy after the picture that it was made from."""
    match = _ROBOFLOW_NAME.search(sample.file_name) if ".rf." in sample.file_name else None
    return match[1] if match else None


@dataclass
class Leaks:
    """From a held-out row to train's."""

    same: dict[int, list[int]] = field(default_factory=dict)
    alike: dict[int, int] = field(default_factory=dict)


def find_leaks(
    train: Sequence[Sample],
    held_out: Sequence[Sample],
    hashes: Callable[[Sequence[Sample]], PerceptualHashes],
) -> Leaks:
    leaks, ours, theirs = Leaks(), hashes(held_out), hashes(train)
    by_source = {source_of(sample): row for row, sample in enumerate(train)}
    nearest: dict[int, tuple[float, int]] = {}
    for row, other, similarity in find_near_duplicates(ours, theirs):
        nearest[row] = max(nearest.get(row, (0, 0)), (similarity, other))

    # That search gives only a few of a picture's look-alikes, and any of the others may be a copy.
    exact = {one.tobytes() for one in theirs}
    suspects = [
        row
        for row, one in enumerate(ours)
        if one.tobytes() in exact or nearest.get(row, (0, 0))[0] >= _PERHAPS_THE_SAME
    ]
    by_pixels = defaultdict(list)
    for other in resembling(theirs, ours[suspects], _PERHAPS_THE_SAME):
        by_pixels[pixels_sha256(train[other])].append(other)
    for row in suspects:
        if by_pixels and (copies := by_pixels.get(pixels_sha256(held_out[row]))):
            leaks.same[row] = copies

    for row, sample in enumerate(held_out):
        if row in leaks.same:
            continue
        if row in nearest:
            leaks.alike[row] = nearest[row][1]
        elif (source := source_of(sample)) and source in by_source:
            leaks.alike[row] = by_source[source]
    return leaks


def pixels_sha256(sample: Sample) -> tuple[int, bytes]:
    """The same after a change of format, or of metadata."""
    return sample.width, hashlib.sha256(sample.open().tobytes()).digest()
