"""Two-sample tests, by nearest neighbours, of whether a flip changes a group."""

import math
from collections.abc import Mapping

import numpy as np

from coach_pipeline.recipes.flips.descriptors import Axis, Descriptors, Floats

_MIN_ALONE, _MIN_WITH_TWIN = 5, 3  # Fewer members often point one way by chance.
_MIN_AGREEMENT = 0.8  # The margins' sum, over that of their sizes: nine tenths point one way.
_MIN_Z = 3.0  # In standard errors.
_MIN_MARGIN = 0.33  # As a share of the distance. Lighting from one side alone gives less.
_MIN_DISTANCE = 0.02  # Identical symmetric parts, a pixel off centre, give less.
_CLEAR_MARGIN = 0.5  # Too few members for _MIN_Z must each have this.
_NOISE = 1e-3  # Distances that differ by less are equal.
_PROBES = 6  # The members of each group that are compared to find its likeliest twin.


def has_direction(group: Descriptors, axis: Axis) -> bool:
    """Return whether the members, once flipped, lie well apart from the others in their group."""
    if len(group) < _MIN_ALONE:
        return False
    same = _neighbour_distances(_to_others(group, group))
    flipped = _neighbour_distances(_to_others(group.flipped(axis), group))
    margin = flipped.mean() - same.mean()
    is_large = margin > max(_MIN_MARGIN * flipped.mean(), _MIN_DISTANCE)
    return bool(is_large) and _are_nearer(same, flipped)


def find_twin(label: int, groups: Mapping[int, Descriptors], axis: Axis) -> int | None:
    """Return the group that a flip turns this one into, however little the two differ."""
    group = groups[label]
    others = [other for other in groups if other != label]
    if len(group) < _MIN_WITH_TWIN or not others:
        return None
    flipped = group.flipped(axis)
    probes = flipped.first(_PROBES)
    twin = min(others, key=lambda other: probes.distances(groups[other].first(_PROBES)).mean())
    # As many of each, since a larger group has nearer neighbours.
    count = min(len(group) - 1, len(groups[twin]))
    theirs = groups[twin].first(count)

    def to_own_and_twin(members: Descriptors) -> tuple[Floats, Floats]:
        to_own = _neighbour_distances(_to_others(members, group)[:, :count])
        return to_own, _neighbour_distances(members.distances(theirs))

    to_own, to_twin = to_own_and_twin(flipped)
    if _are_nearer(to_twin, to_own) and _are_nearer(*to_own_and_twin(group)):
        return twin
    return None


def _are_nearer(near: Floats, far: Floats) -> bool:
    """Return whether the first of each pair of distances is nearly always less, beyond chance."""
    margins = np.where(np.abs(far - near) < _NOISE, 0, far - near)
    if margins.sum() <= _MIN_AGREEMENT * np.abs(margins).sum():
        return False
    is_significant = margins.sum() >= _MIN_Z * np.linalg.norm(margins)
    is_clear = (margins > _CLEAR_MARGIN * far).all()
    return bool(is_significant or is_clear)


def _to_others(members: Descriptors, group: Descriptors) -> Floats:
    """Return the distances from each member, perhaps flipped, to all of its group but itself."""
    count = len(group)
    return members.distances(group)[~np.eye(count, dtype=bool)].reshape(count, count - 1)


def _neighbour_distances(distances: Floats) -> Floats:
    """Return each row's distance to a near neighbour."""
    # Not to the very nearest, which may be another shot of the same part.
    rank = math.isqrt(distances.shape[1]) - 1
    return np.sort(distances, axis=1)[:, rank]
