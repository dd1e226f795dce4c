"""Orders photos from the most unusual to the least, with no labels, and better with each answer.

Most photos are of good parts, so a patch is odd if no other photo has one like it. Only each
photo's oddest patches are kept. Those of good photos then excuse their like, and those of faulty
ones point to theirs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from coach_runtime.sampling import spread
from coach_runtime.verdicts.frames import Floats

_AXES, _WHITENING, _BANK = 128, 0.25, 4096
_PATCHES_FOR_AXES = 400  # Of each photo.
_KEPT = 32  # Patches of each photo.
_WORST, _IN_DEFECT = 3, 4  # Patches that give a photo's score, and that describe its defect.
_CLEANEST = 0.75  # The share of the photos that are taken for good until someone says otherwise.
_MAX_USUAL, _MAX_GOOD, _MAX_EXAMPLES = 256, 300, 64  # Photos that others are compared with.
_ENOUGH_PATCHES = 10_000  # With fewer, their covariance is trusted less.
_ORDINARY, _ODD = 1.5, 3  # Standard deviations.
_ALIKE = 0.5  # The least cosine between the defects of a group's first photo and another.
_MAX_GROUP = 24
_PAIRS_AT_ONCE = 4_000_000
_FAR = np.float32(1e3)  # A squared distance that no patch has.


@dataclass(frozen=True)
class OddPatches:
    """One photo's."""

    heat: Floats  # (rows, columns): how far each patch lies from the bank.
    places: NDArray[np.intp]  # Of the oddest, in the flattened heat map.
    points: Floats  # (kept, axes)
    on_axes: Floats  # The squared distance to the bank, along the axes.
    off_axes: Floats  # And the rest of it.
    mean: Floats  # (axes): of all its patches.


class Bank:
    """Patches of the first photos, along their principal axes."""

    def __init__(self, features: Sequence[Floats]) -> None:
        """Take each photo's (rows, columns, width)."""
        random = np.random.default_rng(0)
        drawn = [random.permutation(_flat(one))[:_PATCHES_FOR_AXES] for one in features]
        patches = np.concatenate(drawn)
        self._mean = patches.mean(axis=0)
        variances, axes = np.linalg.eigh(np.cov(patches.T))
        variances = variances[::-1].clip(min=1e-12)
        scales = (variances + 1e-3 * variances.mean()) ** (-_WHITENING / 2)
        scales /= np.sqrt((variances * scales**2).sum())
        self._transform = (axes[:, ::-1] * scales).astype(np.float32)
        some = [one[: _BANK // len(drawn)] for one in drawn]
        self._points = self._embed(np.concatenate(some))[:, :_AXES].copy()
        self._owners = np.repeat(np.arange(len(some)), list(map(len, some)))

    def find_odd(self, features: Floats, own: int | None = None) -> OddPatches:
        """`own` is the photo's place among the bank's, if it is one of them."""
        embedded = self._embed(_flat(features))
        points = embedded[:, :_AXES]
        off_axes = np.square(embedded[:, _AXES:]).sum(axis=1)
        on_axes = _nearest(points, self._points[self._owners != own])
        squares = on_axes + off_axes
        places = np.resize(np.argsort(-squares)[:_KEPT], _KEPT)
        heat = np.sqrt(squares).reshape(features.shape[:2])
        kept = points[places], on_axes[places], off_axes[places]
        return OddPatches(heat, places, *kept, points.mean(axis=0))

    def _embed(self, patches: Floats) -> Floats:
        return np.asarray((patches - self._mean) @ self._transform)


@dataclass(frozen=True)
class Scores:
    """For each photo."""

    deviations: Floats  # How unusual it is, in standard deviations above the usual.
    oddness: Floats  # (photos, kept): of each of its odd patches.
    defects: Floats  # (photos, axes): its oddest place, as a unit vector.
    means: Floats  # (photos, axes): its look as a whole.

    def groups(self, photos: Sequence[int], count: int) -> list[list[int]]:
        """Group photos, which are given from the most unusual. Each group's first is its oddest.

        An odd photo is grouped with odd ones by its defect, and any other by its whole look.
        """
        left = np.array(photos, np.intp)
        groups: list[list[int]] = []
        while len(left) and len(groups) < count:
            first = left[0]
            if self.deviations[first] > _ORDINARY:
                likeness = self.defects[left] @ self.defects[first]
                least = max(_ORDINARY, min(self.deviations[first] / 2, _ODD))
                is_alike = (likeness >= _ALIKE) & (self.deviations[left] > least)
                distances = np.where(is_alike, -likeness, np.inf)
            else:
                distances = np.linalg.norm(self.means[left] - self.means[first], axis=1)
            distances[0] = -np.inf
            nearest = np.argsort(distances)[:_MAX_GROUP]
            members = np.sort(nearest[distances[nearest] < np.inf])
            if len(members) > 1:
                groups.append(left[members].tolist())
            left = np.delete(left, members)
        return groups


class Ranking:
    """Scores a growing list of photos. It keeps its distances, so an answer costs little."""

    def __init__(self) -> None:
        self._to_usual = _NearestPatches()
        self._to_good = _NearestPatches()

    def score(
        self, odd: Sequence[OddPatches], good: Sequence[int], faulty: Sequence[int]
    ) -> Scores:
        """`good` and `faulty` are the photos that people have answered, the earliest first."""
        points = np.stack([one.points for one in odd])
        on_axes = np.stack([one.on_axes for one in odd])
        off_axes = np.stack([one.off_axes for one in odd])
        first = _worst(np.sqrt(on_axes + off_axes))[:_MAX_USUAL]
        cleanest = np.flatnonzero(first <= np.quantile(first, _CLEANEST))
        usual = set(cleanest.tolist()) - set(faulty)
        known_good = set(good[:_MAX_GOOD])

        on_axes = np.minimum(on_axes, self._to_usual.update(points, usual))
        on_axes = np.minimum(on_axes, self._to_good.update(points, known_good))
        oddness = np.sqrt(on_axes + off_axes)
        logs = np.log(_worst(oddness))
        low, middle = np.quantile(logs, [NormalDist().cdf(-1), 0.5])
        deviations = (logs - middle) / max(middle - low, 1e-3)

        oddest = np.argsort(-oddness, axis=1)[:, :_IN_DEFECT, None]
        defects = np.take_along_axis(points, oddest, axis=1).mean(axis=1)
        ordinary = sorted(usual | known_good)
        if faulty and len(ordinary) > 1:
            examples = defects[spread(list(faulty), _MAX_EXAMPLES)]
            deviations = np.logaddexp(deviations, _likeness(points, examples, ordinary))
        means = np.stack([one.mean for one in odd])
        return Scores(deviations, oddness, _unit_length(defects), means)


class _NearestPatches:
    """Each odd patch's squared distance to the nearest in some other photos."""

    def __init__(self) -> None:
        self._references = set[int]()
        self._squares = np.zeros((0, _KEPT), np.float32)

    def update(self, points: Floats, references: set[int]) -> Floats:
        """Return (photos, kept). Only new photos, and new references, are compared."""
        if not self._references <= references:
            self._references = set()
            self._squares = self._squares[:0]
        new = range(len(self._squares), len(points))
        squares = np.concatenate([self._squares, _to_others(points, new, self._references)])
        added = references - self._references
        self._squares = np.minimum(squares, _to_others(points, range(len(points)), added))
        self._references = references
        return np.asarray(self._squares)


def _to_others(points: Floats, photos: range, references: set[int]) -> Floats:
    """Compare those photos' patches with those of each reference but the photo itself."""
    if not (photos and references):
        return np.full((len(photos), _KEPT), _FAR)
    owners = np.repeat(sorted(references), _KEPT)
    others = _flat(points[sorted(references)])
    ours = _flat(points[photos.start : photos.stop])
    return _nearest(ours, others, np.repeat(photos, _KEPT), owners).reshape(-1, _KEPT)


def _nearest(
    points: Floats,
    others: Floats,
    owners: NDArray[np.intp] | None = None,
    other_owners: NDArray[np.intp] | None = None,
) -> Floats:
    """Return each point's squared distance to the nearest of the others that has another owner."""
    if not len(others):
        return np.ones(len(points), np.float32)
    halves = np.square(others).sum(axis=1) / 2
    step = max(_PAIRS_AT_ONCE // len(others), 1)
    closest = []
    for start in range(0, len(points), step):
        closeness = points[start : start + step] @ others.T
        closeness -= halves
        if owners is not None:
            closeness[owners[start : start + step, None] == other_owners] = -_FAR
        closest.append(closeness.max(axis=1))
    squares = np.einsum("ij,ij->i", points, points) - 2 * np.concatenate(closest)
    return np.asarray(squares.clip(min=1e-6))


def _likeness(points: Floats, examples: Floats, ordinary: list[int]) -> Floats:
    """Return how much each photo is like a known defect, in standard deviations of the ordinary.

    As in `anomaly`, each example has a linear discriminant, and their mean is one more.
    """
    patches = _flat(points[ordinary])
    covariance = np.cov(patches.T)
    shrinkage = max(_ENOUGH_PATCHES / len(patches), 1) * covariance.diagonal().mean() + 1e-12
    covariance += shrinkage * np.eye(len(covariance))
    filters = _unit_length(np.linalg.solve(covariance, (examples - patches.mean(axis=0)).T).T)
    filters = np.vstack([filters, filters.mean(axis=0)]).astype(np.float32)
    responses = _worst(filters @ points.swapaxes(1, 2))
    levels = [NormalDist().cdf(-1), 0.5, NormalDist().cdf(1), 0.95]
    low, middle, high, tail = np.quantile(responses[ordinary], levels, axis=0)
    spreads = np.maximum((high - low) / 2, (tail - middle) / NormalDist().inv_cdf(levels[-1]))
    deviations = (responses - middle) / spreads.clip(min=1e-4)
    return np.asarray((deviations[:, :-1].max(axis=1) + deviations[:, -1]) / 2)


def _worst(values: Floats) -> Floats:
    return np.asarray(np.sort(values, axis=-1)[..., -_WORST:].mean(axis=-1))


def _flat(values: Floats) -> Floats:
    return values.reshape(-1, values.shape[-1])


def _unit_length(rows: Floats) -> Floats:
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12))
