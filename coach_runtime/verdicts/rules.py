"""Which findings make a part faulty."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.errors import require_number
from coach_runtime.images.blobs import Points, blobs_of
from coach_runtime.images.detections import Detections
from coach_runtime.images.locating import Locator, Pose
from coach_runtime.verdicts.limits import MAX_NUMBER, Finding, Limits, Size, Violation, describe
from coach_runtime.verdicts.regions import Box, Mask, Shape, decode_image, parse_shape

IMAGES = "rule_images"  # A field of the manifest: masks and the reference, by their keys.
DEFAULT = "default"  # The limits of the classes that have none of their own.
NOT_LOCATED = (
    "The part could not be located, or its regions lie outside the frame. Check that it is there, "
    "in full view, and the right product."
)
_GRID = 128  # Points along each side of a region, which show whether it is in view.
_MIN_IN_VIEW = 0.99
_MIN_SHARED = 0.7  # Of a region, between two poses that match equally well.


class Region(NamedTuple):
    name: str
    shape: Shape
    limits: Mapping[str, Limits]  # By class.


@dataclass(frozen=True)
class Rules:
    """With no rule, any finding makes a part faulty. The members are as `model.json` has them."""

    ignore: Sequence[str] = ()
    min_size: float | str = 0  # Of a box's longer side.
    min_area: float | str = 0
    region: Any = None  # A shape.
    count: Mapping[str, int] = field(default_factory=dict)
    mm_per_pixel: float | None = None
    limits: Mapping[str, Any] = field(default_factory=dict)  # By class.
    regions: Mapping[str, Any] = field(default_factory=dict)  # Each a shape, with any `limits`.
    reference: Mapping[str, Any] | None = None  # Its `image`, its `size` and the `pattern`.
    images: Mapping[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        """Read a manifest's fields. Raise ValueError for rules that make no sense."""
        rules = cls(**fields.get("rules", {}), images=fields.get(IMAGES, {}))
        for number in (*rules.count.values(), rules.mm_per_pixel or 0):
            require_number("a number in rules", number, 0.0, MAX_NUMBER)
        if isinstance(rules.ignore, str) or not all(isinstance(n, str) for n in rules.ignore):
            raise ValueError("ignore in rules must list names")
        for size in (*rules._least.values(), *(size for _, size in rules.size_limits())):
            size.of_pixels(1, rules.mm_per_pixel)
        if rules._locator and not rules.places:
            raise ValueError("a reference moves the regions, so give a region too")
        return rules

    @cached_property
    def places(self) -> list[Region]:
        """The regions. With none, the rules apply in the whole image."""
        given = {"": self.region} if self.region else {}
        return [
            Region(name, parse_shape(one, self.images), _limits_in(one))
            for name, one in {**given, **self.regions}.items()
        ]

    @property
    def bounds(self) -> list[float]:
        """The box around all regions, of which there are some."""
        boxes = np.array([region.shape.bounds for region in self.places], float)
        return [*boxes[:, :2].min(axis=0).clip(min=0).tolist(), *boxes[:, 2:].max(axis=0).tolist()]

    def size_limits(self) -> Iterator[tuple[str, Size]]:
        """Yield every limit on a size, with its measure."""
        for by_class in (self._limits, *(region.limits for region in self.places)):
            yield from (pair for limits in by_class.values() for pair in limits.sizes.items())

    def locate(self, image: Image.Image) -> Pose | None:
        """Return where the part lies, or None if its regions cannot be placed."""
        if not self._locator:
            return Pose()
        poses = self._locator.locate(image)
        if not poses:
            return None
        best, *rivals = poses
        frame = Box((0, 0, *image.size))
        for shape, points in self._points:
            placed = best.to_frame(points)
            if frame.contains(placed).mean() < _MIN_IN_VIEW:
                return None
            if any(shape.contains(one.to_reference(placed)).mean() < _MIN_SHARED for one in rivals):
                return None
        return best

    def violations(self, found: Detections, pose: Pose | None = None) -> list[Violation]:
        """Return what the defects break, each in its region."""
        violations: list[Violation] = []
        for region, findings in self._by_region(found, pose):
            place = f" in {region.name}" if region and region.name else ""
            for label in dict.fromkeys(
                one.label for one in findings if one.label not in self.count
            ):
                own = [one for one in findings if one.label == label]
                if limits := self._limits_of(label, region):
                    violations += limits.violations(own, self.mm_per_pixel, place)
                else:
                    violations += (self._not_allowed(one, place) for one in own)
        return violations

    def miscount(self, found: Detections, pose: Pose | None = None) -> tuple[str, int] | None:
        """Return the first class whose count is wrong, and how many there are."""
        for name, wanted in self.count.items():
            groups = self._by_region(found.filter(name), pose)
            count = len({one.row for _, findings in groups for one in findings})
            if count != wanted:
                return name, count
        return None

    def fault(self, size_wh: tuple[int, int]) -> str | None:
        """Return why the rules cannot apply to an image of that size, if so."""
        drawn_on = tuple(self.reference["size"]) if self.reference else size_wh
        frame = "{} x {} pixels".format(*drawn_on)
        for name, shape, _ in self.places:
            region = f"The region {name}" if name else "The region in the rules"
            if isinstance(shape, Mask) and shape.painted.shape[::-1] != drawn_on:
                painted = "{} x {}".format(*shape.painted.shape[::-1])
                return (
                    f"{region} is a mask of {painted}, for a frame of {frame}. Check the camera, "
                    "or paint it again."
                )
            if (np.array(shape.bounds[:2]) >= drawn_on).any():
                return (
                    f"{region} lies outside this frame of {frame}. Check the camera, or change "
                    "the region."
                )
        return None

    def _by_region(
        self, found: Detections, pose: Pose | None
    ) -> Iterator[tuple[Region | None, list[Finding]]]:
        """Yield what lies in each region and is large enough to count, surest first."""
        rows = zip(found.labels.tolist(), found.scores.tolist(), blobs_of(found), strict=True)
        findings = [Finding(row, *one) for row, one in enumerate(rows) if one[0] not in self.ignore]
        findings = sorted(filter(self._is_large_enough, findings), key=lambda one: -one.score)
        if not self.places:
            yield None, findings
        for region in self.places:
            pieces = _within(findings, region.shape, pose or Pose())
            yield region, list(filter(self._is_large_enough, pieces))

    def _is_large_enough(self, finding: Finding) -> bool:
        return all(
            least.of_pixels(getattr(finding.blob, measure), self.mm_per_pixel) >= least.value
            for measure, least in self._least.items()
        )

    def _limits_of(self, label: str, region: Region | None) -> Limits | None:
        layers = (region.limits if region else {}), self._limits
        own = (layer[name] for layer in layers for name in (label, DEFAULT) if name in layer)
        return next(own, None)

    def _not_allowed(self, finding: Finding, place: str) -> Violation:
        reason = f"Found {finding.label}{place}, where none is allowed." if place else ""
        for measure, least in self._least.items():
            figure = least.of_pixels(getattr(finding.blob, measure), self.mm_per_pixel)
            reason = describe(finding.label, measure, figure, least, place)
        return Violation(finding.label, finding.score, [finding.row], reason)

    @cached_property
    def _least(self) -> dict[str, Size]:
        sizes = {"size": Size.parse(self.min_size, 1), "area": Size.parse(self.min_area, 2)}
        return {measure: size for measure, size in sizes.items() if size.value}

    @cached_property
    def _limits(self) -> dict[str, Limits]:
        return _limits_in({"limits": self.limits})

    @cached_property
    def _locator(self) -> Locator | None:
        if not self.reference:
            return None
        small = decode_image(self.images[self.reference["image"]])
        return Locator(small, self.reference["size"], self.reference["pattern"])

    @cached_property
    def _points(self) -> list[tuple[Shape, Points]]:
        assert self.reference
        pairs = ((one.shape, points_in(one.shape, self.reference["size"])) for one in self.places)
        return [(shape, points) for shape, points in pairs if len(points)]


def points_in(shape: Shape, size_wh: Sequence[int]) -> Points:
    """Return an even sample of the shape, as far as it lies in an image of that size."""
    first, last = np.reshape(shape.bounds, (2, 2)).clip(0, size_wh)
    grid = first + (np.argwhere(np.ones((_GRID, _GRID))) + 0.5) / _GRID * (last - first)
    return np.asarray(grid[shape.contains(grid)])


def _limits_in(given: Any) -> dict[str, Limits]:
    by_class = given.get("limits", {}) if isinstance(given, Mapping) else {}
    return {label: Limits.parse(limits) for label, limits in by_class.items()}


def _within(findings: Sequence[Finding], shape: Shape, pose: Pose) -> Iterator[Finding]:
    def contains(points: Points) -> NDArray[np.bool_]:
        return shape.contains(pose.to_reference(points))

    for one in findings:
        if piece := one.blob.within(contains):
            yield one._replace(blob=piece)
