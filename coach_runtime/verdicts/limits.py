"""Sizes as a drawing writes them, and the limits on one class of defect."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self

from coach_runtime.errors import require_number
from coach_runtime.images.blobs import Blob

MAX_NUMBER = 1e12
POWERS = {"length": 1, "width": 1, "area": 2, "total_area": 2}  # Of each limit's unit.
PIXELS = "px"
_MILLIMETRES = {"um": 1e-3, "mm": 1, "cm": 10, "in": 25.4}
_SIZE = re.compile(
    r"(?P<number>[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)\s*(?P<unit>[a-z]+)\s*(?P<square>\^?2|²)?"
)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_MICRO = str.maketrans("µμ", "uu")
_PHRASES = {"size": "{} long", "length": "{} long", "width": "{} wide", "area": "of {}"}


class Size(NamedTuple):
    value: float
    unit: str = PIXELS
    power: int = 1  # 2 for an area.

    @classmethod
    def parse(cls, given: object, power: int) -> Self:
        """Read `0.8 mm`, `0.5 mm2` or a number of pixels. Raise ValueError for anything else."""
        if not isinstance(given, str):
            require_number("a size", given, 0.0, MAX_NUMBER)
            return cls(float(given), PIXELS, power)  # type: ignore[arg-type]
        found = _SIZE.fullmatch(given.strip().translate(_MICRO).lower())
        is_pixels = found and found["unit"] == PIXELS
        has_unit = found and found["unit"] in _MILLIMETRES
        is_square = bool(found and found["square"])
        if not (found and (is_pixels or has_unit)) or (
            is_square != (power == 2) and (has_unit or is_square)
        ):
            example = "an area, such as 0.5 mm2" if power == 2 else "a length, such as 0.8 mm"
            raise ValueError(f"give {example} or 40 px")
        if _THOUSANDS.fullmatch(found["number"]):
            raise ValueError("its comma could mean thousands or decimals, so write a point or none")
        value = float(found["number"].replace(",", "."))
        require_number("a size", value, 0.0, MAX_NUMBER)
        return cls(value, found["unit"], power)

    def __str__(self) -> str:
        return f"{_plain(self.value)} {self._unit}"

    def of_pixels(self, pixels: float, mm_per_pixel: float | None) -> float:
        """Return a measure in this size's unit."""
        if self.unit == PIXELS:
            return round(pixels, 6)
        if not mm_per_pixel:
            raise ValueError(f"{self} needs a scale: give mm_per_pixel, or a target")
        return float(f"{pixels * (mm_per_pixel / _MILLIMETRES[self.unit]) ** self.power:.9g}")

    def compared_with(self, figure: float) -> tuple[str, str]:
        """Return the figure with its unit, in digits enough to tell it from this, and the limit."""
        places = max(1 - math.floor(math.log10(figure or 1)), 0)
        while figure != self.value and round(figure, places) <= self.value and places < 12:
            places += 1
        shown = figure if figure == self.value else round(figure, places)
        relation = "at" if figure == self.value else "over"
        return f"{_plain(shown)} {self._unit}", f"{relation} the limit of {_plain(self.value)}"

    @property
    def _unit(self) -> str:
        return self.unit + "2" * (self.power == 2)


class Finding(NamedTuple):
    """A detection, or the piece of one that lies in a region."""

    row: int
    label: str
    score: float
    blob: Blob


class Violation(NamedTuple):
    """It stands at any threshold up to its score."""

    label: str
    score: float
    rows: Sequence[int]
    reason: str = ""  # Empty if no finding of the class is allowed, whatever its size.


@dataclass(frozen=True)
class Limits:
    """The most that is allowed of one class."""

    sizes: Mapping[str, Size]
    count: int | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        count = given.get("count")
        if count is not None:
            require_number("a count", count, 0.0, MAX_NUMBER)
        names = sorted(given.keys() - {"count"})
        return cls({name: Size.parse(given[name], POWERS[name]) for name in names}, count)

    def violations(
        self, findings: Sequence[Finding], mm_per_pixel: float | None, place: str
    ) -> Iterator[Violation]:
        """Yield what the findings of one class break. They come surest first."""
        label = findings[0].label
        rows = [one.row for one in findings]
        for measure, limit in self.sizes.items():
            if measure == "total_area":
                areas = accumulate(one.blob.area for one in findings)
                totals = [limit.of_pixels(area, mm_per_pixel) for area in areas]
                if over := [
                    one for one, n in zip(findings, totals, strict=True) if n > limit.value
                ]:
                    reason = describe(label, "area", totals[-1], limit, f" in all{place}")
                    yield Violation(label, over[0].score, rows, reason)
                continue
            for one in findings:
                figure = limit.of_pixels(getattr(one.blob, measure), mm_per_pixel)
                if figure > limit.value:
                    reason = describe(label, measure, figure, limit, place)
                    yield Violation(label, one.score, [one.row], reason)
        if self.count is not None and len(findings) > self.count:
            reason = f"It has {len(findings)} of {label}{place}, over the limit of {self.count}."
            yield Violation(label, findings[self.count].score, rows, reason)


def describe(label: str, measure: str, figure: float, limit: Size, place: str) -> str:
    """Return a sentence such as `Pit of 0.62 mm2, over the limit of 0.5.`"""
    size, comparison = limit.compared_with(figure)
    return f"{label[:1].upper()}{label[1:]} {_PHRASES[measure].format(size)}{place}, {comparison}."


def _plain(number: float) -> str:
    return f"{number:.12f}".rstrip("0").rstrip(".") if number < 1 else f"{number:.13g}"
