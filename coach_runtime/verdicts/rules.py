"""Which detections make a part faulty."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coach_runtime.errors import require_number
from coach_runtime.images.detections import Detections
from coach_runtime.images.masks import decode_columns

_MAX = 1e12


@dataclass(frozen=True)
class Rules:
    """With no rule, any detection makes a part faulty. Sizes are in the image's pixels."""

    ignore: Sequence[str] = ()
    min_size: float = 0  # Of a box's longer side.
    min_area: float = 0
    region: Sequence[float] | None = None  # Left, top, right, bottom.
    count: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        rules = cls(**fields.get("rules", {}))
        sizes = (rules.min_size, rules.min_area)
        for number in (*sizes, *rules.count.values(), *(rules.region or ())):
            require_number("a number in rules", number, 0.0, _MAX)
        if isinstance(rules.ignore, str) or not all(isinstance(n, str) for n in rules.ignore):
            raise ValueError("ignore in rules must list names")
        if rules.region is not None:
            require_box(rules.region)
        return rules

    def kept(self, found: Detections) -> Detections:
        """Return those that the verdict rests on: defects, and objects that are counted."""
        is_kept = ~np.isin(found.labels, [*self.ignore]) & self.large_enough(found)
        if self.region:
            is_kept &= _reach_into(found, self.region)
        return found[is_kept]

    def large_enough(self, found: Detections) -> NDArray[np.bool_]:
        """Flag those that reach the least size and area."""
        is_long = (found.boxes[:, 2:] - found.boxes[:, :2]).max(axis=1) >= self.min_size
        return np.asarray(is_long & (found.areas >= self.min_area) if self.min_area else is_long)

    def defects(self, kept: Detections) -> Detections:
        return kept[~np.isin(kept.labels, [*self.count])] if self.count else kept

    def miscount(self, kept: Detections) -> tuple[str, int] | None:
        """Return the first class whose count is wrong, and how many there are."""
        for name, wanted in self.count.items():
            count = int((kept.labels == name).sum())
            if count != wanted:
                return name, count
        return None

    def fault(self, size_wh: tuple[int, int]) -> str | None:
        """Return why the rules cannot apply to an image of that size, if so."""
        if self.region and (self.region[0] >= size_wh[0] or self.region[1] >= size_wh[1]):
            return (
                "The region in the rules lies outside this frame of {} x {} pixels. Check the "
                "camera, or change the region."
            ).format(*size_wh)
        return None


def require_box(corners: Sequence[float]) -> None:
    if not (len(corners) == 4 and 0 <= corners[0] < corners[2] and 0 <= corners[1] < corners[3]):
        raise ValueError("give the region as left, top, right and bottom, in pixels")
    if max(corners) <= 1:
        raise ValueError("give the region in pixels, not as shares of the image")


def _reach_into(found: Detections, region: Sequence[float]) -> NDArray[np.bool_]:
    overlaps = (found.boxes[:, :2] < region[2:]) & (found.boxes[:, 2:] > region[:2])
    touches = np.asarray(overlaps.all(axis=1))
    left, top, right, bottom = np.minimum(region, found.image_size_wh * 2).round().astype(int)
    if found.mask_rles:
        for row in np.flatnonzero(touches):
            touches[row] = decode_columns(found.mask_rles[row], left, right)[top:bottom].any()
    return touches
