"""Chooses the images that are most worth labelling."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from coach_pipeline.datasets.checks.duplicates import PerceptualHashes, alike_to
from coach_runtime.verdicts.frames import Floats
from coach_runtime.verdicts.profile import Neighbours, distances

MARKED, NOVEL, DOUBTFUL, TYPICAL = "marked as wrong", "unlike anything seen", "doubtful", "variety"

_MAX_NOVEL = 0.5  # Of a batch, since a batch of oddities alone teaches little.
_MAX_CANDIDATES = 3000  # Each is compared with every other.
_SURE_WEIGHT = 0.25  # What an image counts for if the model has no doubt of it.
_FIXED_CAMERA = 20, 0.25  # With so many look-alikes, and this share, only embeddings can tell.


class _Choice:
    def __init__(self, known: Neighbours, points: Floats, hashes: PerceptualHashes) -> None:
        self.points = points
        self._hashes = hashes
        self._spacing = known.spacing
        self.gaps = distances(points, known.points).min(axis=1)  # To any labelled or chosen image.
        self.is_free = np.ones(len(points), np.bool_)

    def take(self, row: int) -> int:
        away = distances(self.points, self.points[[row]])[:, 0]
        alike = alike_to(self._hashes[[row]], self._hashes)
        if alike.sum() > _FIXED_CAMERA[0] and alike.mean() > _FIXED_CAMERA[1]:
            alike &= away < self._spacing / 2
        self.gaps = np.minimum(self.gaps, away)
        self.is_free &= ~alike
        self.is_free[row] = False
        return row


def choose(
    known: Neighbours,
    embeddings: Floats,
    doubt: Floats,
    hashes: PerceptualHashes,
    marked: Sequence[int],
    count: int,
) -> list[tuple[int, str]]:
    """Rows, each with its reason. There are fewer if the rest are near-duplicates of these."""
    points = known.project(embeddings)
    choice = _Choice(known, points, hashes)
    novelty = known.novelty(points)

    def in_order() -> Iterator[tuple[int, str]]:
        yield from ((choice.take(row), MARKED) for row in marked if choice.is_free[row])
        yield from (
            (row, NOVEL) for row in islice(_novel(choice, novelty), int(_MAX_NOVEL * count))
        )
        for row in _representative(choice, _SURE_WEIGHT + doubt):
            yield row, NOVEL if novelty[row] > 1 else DOUBTFUL if doubt[row] > 0.5 else TYPICAL

    return list(islice(in_order(), count))


def _novel(choice: _Choice, novelty: Floats) -> Iterator[int]:
    """Choose the most novel images. Each counts for less once one like it is chosen."""
    first_gaps = choice.gaps + 1e-6
    while (is_open := choice.is_free & (novelty > 1)).any():
        yield choice.take(int(np.where(is_open, novelty * choice.gaps / first_gaps, -1).argmax()))


def _representative(choice: _Choice, weights: Floats) -> Iterator[int]:
    """Choose the images that bring the most weight nearer: greedy facility location."""
    while choice.is_free.any():
        rows = np.flatnonzero(choice.is_free)
        rows = rows[np.argsort(-(weights * choice.gaps)[rows], kind="stable")[:_MAX_CANDIDATES]]
        between = np.square(distances(choice.points[rows], choice.points[rows]))
        while (is_free := choice.is_free[rows]).any():
            gains = (np.square(choice.gaps[rows]) - between).clip(min=0) @ weights[rows]
            yield choice.take(int(rows[np.where(is_free, gains, -1).argmax()]))
