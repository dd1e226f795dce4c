"""How far an image's embedding lies from those of the training images."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.verdicts.frames import Floats

_AXES, _NEAREST, _AROUND = 64, 3, 10
_USUAL = 0.97  # This share of unchanged images has a novelty of 1 or less.
_PAIRED = 0.85  # The novelty that is enough for an image with a nearer twin among so many new ones.
_TOGETHER = 50
_MIN_HELD_OUT = 10
_TINY = 1e-6


def _squared_lengths(points: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", points, points))


def distances(some: Floats, others: Floats) -> Floats:
    squares = _squared_lengths(some)[:, None] + _squared_lengths(others)
    return np.asarray(np.sqrt(np.maximum(squares - 2 * some @ others.T, 0)), np.float32)


@dataclass(frozen=True)
class Neighbours:
    """The known images, as points along their embeddings' principal axes."""

    mean: Floats
    scale: Floats
    axes: Floats  # (width, axes)
    points: Floats  # (images, axes + 1). The last coordinate is the distance from the axes.
    limit: Floats  # One number.

    @classmethod
    def fit(cls, train: Floats, held_out: Floats) -> Self:
        """Held-out images show how far an unchanged one lies, and are then known too."""
        mean, spread = train.mean(axis=0), train.std(axis=0)
        scale = spread + 0.1 * np.median(spread) + _TINY  # So that a dead channel stays quiet.
        count = min(_AXES, max(len(train) // 4, 1))
        axes = np.linalg.svd((train - mean) / scale, full_matrices=False)[2][:count].T
        unit = np.ones((), np.float32)
        space = cls(mean, scale, axes.astype(np.float16).astype(np.float32), train[:0], unit)
        known = replace(space, points=space.project(train))
        limits = [np.quantile(known._novelty(known._between), _USUAL)]
        if len(held_out) >= _MIN_HELD_OUT:
            limits.append(np.quantile(known.novelty(space.project(held_out)), _USUAL))
        everything = space.project(np.concatenate([train, held_out]))
        return replace(space, points=everything, limit=np.array(max(*limits, _TINY), np.float32))

    def project(self, embeddings: Floats) -> Floats:
        standard = (embeddings - self.mean) / self.scale
        along = standard @ self.axes
        off = np.sqrt(np.maximum(_squared_lengths(standard) - _squared_lengths(along), 0))
        return np.concatenate([along, off[:, None]], axis=1, dtype=np.float32)

    def novelty(self, points: Floats) -> Floats:
        """Over 1 for an image that lies further out than nearly all unchanged ones."""
        return self._novelty(distances(points, self.points))

    def are_novel(self, points: Floats) -> NDArray[np.bool_]:
        """Among images that came together. A new class can lie near the known ones, but its images
        are more like each other than like those."""
        is_novel = np.zeros(len(points), np.bool_)
        for start in range(0, len(points), _TOGETHER):
            some = points[start : start + _TOGETHER]
            to_known, to_others = distances(some, self.points), distances(some, some)
            to_others[to_others < self.spacing / 2] = np.inf  # Itself, and its copies.
            limits = np.where(to_others.min(axis=1) < to_known.min(axis=1), _PAIRED, 1)
            is_novel[start : start + _TOGETHER] = self._novelty(to_known) > limits
        return is_novel

    @cached_property
    def spacing(self) -> float:
        """The usual distance from a known image to its nearest other."""
        return max(float(np.median(self._between.min(axis=1))), _TINY)

    @cached_property
    def _between(self) -> Floats:
        between = distances(self.points, self.points)
        np.fill_diagonal(between, between.max())
        return between

    @cached_property
    def _sparseness(self) -> Floats:
        return np.asarray(np.sort(self._between)[:, : _AROUND // 2].mean(axis=1) + _TINY)

    def _novelty(self, to_known: Floats) -> Floats:
        """A distance counts for more where the known images lie close together."""
        around = to_known.argpartition(min(_AROUND, len(self.points)) - 1)[:, :_AROUND]
        nearest = np.sort(to_known)[:, :_NEAREST].mean(axis=1)
        return np.asarray(nearest / np.sqrt(self._sparseness[around].mean(axis=1)) / self.limit)
