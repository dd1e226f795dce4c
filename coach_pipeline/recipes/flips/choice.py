"""Decides the flips that the parameters leave open.

A flip keeps an image's labels, so it teaches the truth only where flipped images look like
unflipped ones. That must hold for each class alone: left and right hands are symmetric together.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.recipes.flips.descriptors import Axis
from coach_pipeline.recipes.flips.groups import ALL, GOOD, Groups, gather_groups
from coach_pipeline.recipes.flips.symmetry import find_twin, has_direction
from coach_pipeline.vision.labels import Split

PARAMETERS: dict[str, Axis] = {"horizontal_flips": "horizontal", "vertical_flips": "vertical"}


def choose_flips(train: Split, params: Mapping[str, Any], emit: Listener) -> dict[str, bool]:
    """Return a value for each flip that is null in `params`, and say what was chosen."""
    axes = [axis for name, axis in PARAMETERS.items() if params.get(name, False) is None]
    if not axes:
        return {}
    reasons = find_asymmetries(train, axes)
    chosen = {name: axis not in reasons for name, axis in PARAMETERS.items() if axis in axes}
    for name, is_flipped in chosen.items():
        reason = reasons.get(PARAMETERS[name], "flipped images look like the others")
        emit(Notice(message=f"Chose {name}: {str(is_flipped).lower()}, because {reason}."))
    return chosen


def find_asymmetries(train: Split, axes: Sequence[Axis]) -> dict[Axis, str]:
    """Return each of the axes along which the images must not be flipped, with the reason."""
    reasons: dict[Axis, str] = {}
    for groups in gather_groups(train):
        for axis in axes:
            reason = reasons.get(axis) or _objection(groups, axis, train.classes)
            if reason:
                reasons[axis] = reason
        if len(reasons) == len(axes):
            break
    return reasons


def _objection(groups: Groups, axis: Axis, classes: Sequence[str]) -> str | None:
    names = {ALL: "the images", GOOD: "good parts"}
    names |= {label: f"examples of {name!r}" for label, name in enumerate(classes)}
    for label, group in groups.items():
        if has_direction(group, axis):
            return f"{names[label]} look different when flipped"
    of_classes = {label: group for label, group in groups.items() if label != ALL}
    for label in of_classes:
        twin = find_twin(label, of_classes, axis)
        if twin is not None:
            return f"flipped {names[label]} look like {names[twin]}"
    return None
