"""Whether a frame is a usable picture of the trained product, judged by the training images.

A frame under the `FrameLimits` shows nothing, and is an `error`. One that fails the stricter
`FrameChecks` may still show a defect: it can be `nok`, but never `ok`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime import files
from coach_runtime.errors import require_number
from coach_runtime.verdicts.frames import Floats, Frame, measure
from coach_runtime.verdicts.profile import Measured, Profile, distances

FIELD = "frame_ranges"  # Of the manifest.
Range = Sequence[float | None]  # The least and the most. None is no limit.

# Each of the FrameLimits is this share of the training images' low percentile.
_SHARES = (0.25, 0.3, 0.5, 0.3, 1)
_LOW = 2
# Where every training image has a large defect, a good part has far less contrast than any.
_MAX_CONTRAST = 12

_MIN_IMAGES = 8  # Fewer show only the size.
_TAIL = 1  # Percent at each end, so that one bad training image moves no limit.
_SIZE_MARGIN = 0.1  # As a logarithm.
_SIZE_SPREAD = 0.15  # As a share of the sizes' own range.
_BANDS = ("black_band", "band")
_BAND_MARGIN = 0.03
_BAND_GROWTH = 1.5
_WIDE_BAND = 0.2
_ALL_BLACK = 0.97  # Then it is the lamp.
_NEAREST = 3
_OVER_MEDIAN, _OVER_TAIL = 2.5, 1.2  # A distance's limit, as multiples of the known images'.
_WITHOUT_GOOD_PARTS = 1.25  # A good part is then unlike every training image.
_LAYOUT_FLOOR = 2.0  # The distance at which each of the 64 cells differs by a quarter.

_BLURRED = "The frame is blurred. Check the focus, the lens, and the exposure time."
_NOISY = "The frame is noisy. Check the camera's gain, the lamp and the cable."
_NO_PROFILE = f"The frame cannot be checked. Copy {files.PROFILE} with the model's other files."
_TEACH = "If such frames are normal, add some to the dataset."


class _Check(NamedTuple):
    """How far a measure may lie under and over the training images', and what that means."""

    under: tuple[float, str] | None = None
    over: tuple[float, str] | None = None
    defects_raise_it: bool = False


# In the order in which they explain a frame: a dark one has little detail too.
_CHECKS = {
    "brightness": _Check(
        (0.4, "The frame is much darker than the training images. Check the lamp and exposure."),
        (0.4, "The frame is much brighter than the training images. Check the lamp and exposure."),
    ),
    "focus_x": _Check((0.45, _BLURRED)),
    "focus_y": _Check((0.45, _BLURRED)),
    "contrast": _Check(
        (0.5, "The frame has little contrast. Clean the lens, and check that the part is in view."),
        (0.6, "The frame is much harsher than the training images. Check for glare and noise."),
        defects_raise_it=True,
    ),
    "detail_x": _Check((0.6, _BLURRED), defects_raise_it=True),
    "detail_y": _Check((0.6, _BLURRED), defects_raise_it=True),
    "noise": _Check(over=(0.7, _NOISY)),
    "sharpness": _Check(
        (0.45, _BLURRED),
        (0.45, "The frame shows only grain. Check the focus, the camera's gain and the lamp."),
    ),
}


@dataclass(frozen=True)
class FrameLimits:
    """The least that a frame must have. The defaults are for a model that stores none."""

    short_side: float = 8
    brightness: float = 12  # The 95th percentile of its grey levels.
    unsaturated: float = 0.02  # A share of its pixels.
    contrast: float = 3  # From the 5th percentile to the 95th.
    variation: float = 1  # 0 if all pixels are equal, and otherwise 1.

    @classmethod
    def of(cls, frames: Iterable[Frame]) -> Self:
        measured = [_levels(frame) for frame in frames]
        limits = np.percentile(measured, _LOW, axis=0, method="lower") * _SHARES
        side, brightness, unsaturated, contrast, variation = limits.round(3).tolist()
        return cls(side, brightness, unsaturated, min(contrast, _MAX_CONTRAST), variation)

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        limits = cls(**fields.get("frame_limits", {}))
        for name, value in asdict(limits).items():
            require_number(f"{name} in frame_limits", value, 0.0, 1e6)
        return limits

    def as_fields(self) -> dict[str, Any]:
        return {"frame_limits": asdict(self)}

    def fault(self, frame: Frame) -> str | None:
        """Return why the frame cannot be judged, if so."""
        side, brightness, unsaturated, contrast, variation = _levels(frame)
        if side < self.short_side:
            return "The frame is only {} x {} pixels. Check the camera.".format(*frame.size_wh)
        if brightness < self.brightness:
            return (
                f"The frame is black or far too dark: its highlights are at {brightness:g} "
                f"of 255, and it needs {self.brightness:g}. Check the lamp and the exposure."
            )
        if unsaturated < self.unsaturated:
            return (
                f"The frame is blown out: {1 - unsaturated:.0%} of it is white. Check the "
                "lamp and the exposure."
            )
        if contrast < self.contrast or variation < self.variation:
            return "The frame is blank. Check the camera, and that the part is in view."
        return None


@dataclass(frozen=True)
class FrameChecks:
    ranges: Mapping[str, Range] = field(default_factory=dict)
    profile: Profile | None = None

    @classmethod
    def parse(cls, fields: dict[str, Any], profile: Profile | None, threshold: float) -> Self:
        """Read the ranges. A model that stores none gets those of its profile or its sizes."""
        if FIELD in fields:
            for name, (least, most) in fields[FIELD].items():
                for limit in (least or 0, most or 0):
                    require_number(f"{name} in {FIELD}", limit, -1e9, 1e9)
            return cls(fields[FIELD], profile)
        if profile is not None:
            return cls(ranges_of(profile, profile.table["score"] < threshold), profile)
        if sizes := fields.get("image_sizes"):
            (narrow, low), (wide, high) = sizes
            corners = np.array([[narrow, narrow, wide, wide], [low, high, low, high]], np.float32)
            return cls(size_ranges(*corners))
        return cls()

    def fault(self, frame: Frame) -> str | None:
        """Return why a part may not pass on this frame, if so."""
        return next(self._faults(frame), None)

    def missing_rows(self, frame: Frame) -> str | None:
        """Return a reason if a wide band is zeros, as lost packets or a stalled writer leave."""
        is_wide = _WIDE_BAND <= frame.measures["black_band"] < _ALL_BLACK
        return self._band_fault("black_band", frame) if is_wide else None

    def may_lack_rows(self, image: Image.Image) -> bool:
        """Tell, without the model, whether it has more black rows than any training image."""
        _, most = self.ranges.get("black_band", (None, _WIDE_BAND))
        return measure(image).measures["black_band"] > (most or 0)

    def _band_fault(self, name: str, frame: Frame) -> str | None:
        if not (self._side(name, frame.measures[name]) or self._has_unknown_band(name, frame)):
            return None
        return (
            f"Part of the frame is missing: {frame.measures[name]:.0%} of it is an empty band of "
            "rows or columns. Check the camera's cable, and that the file was written whole."
        )

    def _faults(self, frame: Frame) -> Iterator[str]:
        width, height = frame.size_wh
        sizes = {"width": width, "height": height, "aspect": width / height}
        if any(self._side(name, value) for name, value in sizes.items()):
            yield self._wrong_size(width, height)
        yield from filter(None, (self._band_fault(name, frame) for name in _BANDS))
        for name, check in _CHECKS.items():
            side = self._side(name, frame.measures[name])
            if side and getattr(check, side):
                yield getattr(check, side)[1]
        if self.profile is None:
            if "novelty" in self.ranges:
                yield _NO_PROFILE
            return
        if "novelty" in self.ranges:
            known = self.profile.neighbours
            point = known.project(frame.embedding[None])
            if self._side("novelty", _nearness(distances(point, known.points))[0]):
                yield (
                    "This does not look like the product that the model was trained on. Check that "
                    f"the right part is in view, whole and in focus. {_TEACH}"
                )
        if self.profile.layouts is not None:
            to_known = distances(frame.layout[None], self.profile.layouts)
            if self._side("layout", _nearness(to_known)[0]):
                yield (
                    "The part is out of place, or something hides part of it. Check its position, "
                    f"and that nothing covers the lens. {_TEACH}"
                )

    def _has_unknown_band(self, name: str, frame: Frame) -> bool:
        """Tell whether a novel frame has a wide band, where the profile records no bands."""
        if self.profile is None or name in self.ranges or frame.measures[name] < _WIDE_BAND:
            return False
        return bool(self.profile.novelty([Measured(frame)])[0] > 1)

    def _side(self, name: str, value: float) -> str | None:
        """Return `under` or `over` for a value outside its range."""
        least, most = self.ranges.get(name, (None, None))
        if least is not None and value < least:
            return "under"
        return "over" if most is not None and value > most else None

    def _wrong_size(self, width: int, height: int) -> str:
        narrow, wide = self.ranges["width"]
        low, high = self.ranges["height"]
        return (
            f"The frame has the wrong size or shape: {width} x {height} pixels. The model takes "
            f"{narrow:.0f} x {low:.0f} to {wide:.0f} x {high:.0f}, shaped as its training images. "
            "Check the camera's resolution and region, or train on images of this size."
        )


def ranges_of(profile: Profile, is_good: NDArray[np.bool_]) -> dict[str, Range]:
    """Return the limits of each measure. `is_good` marks the images of parts that may pass."""
    table = profile.table
    count = len(profile)
    ranges = size_ranges(table["width"], table["height"])
    for name in filter(table.__contains__, _BANDS):
        widest = float(np.percentile(table[name], 100 - _TAIL, method="lower"))
        ranges[name] = [None, round(_BAND_GROWTH * widest + _BAND_MARGIN, 3)]
    if count < _MIN_IMAGES:
        return ranges

    has_good_parts = is_good.sum() >= _MIN_IMAGES
    usual = is_good if has_good_parts else np.ones(count, np.bool_)
    widening = 1 + 2 / int(usual.sum())  # Few images show only part of their range.
    for name, (under, over, defects_raise_it) in _CHECKS.items():
        if name in table and (has_good_parts or not defects_raise_it):
            low, high = np.percentile(table[name][usual], [_TAIL, 100 - _TAIL]).tolist()
            least = under and round(low - widening * under[0], 3)
            most = over and round(high + widening * over[0], 3)
            ranges[name] = [least, most]

    widening *= 1 if has_good_parts else _WITHOUT_GOOD_PARTS
    novelty = widening * _distance_limit(profile.neighbours.points, profile.trained, usual)
    ranges["novelty"] = [None, round(novelty, 4)]
    if profile.layouts is not None:
        layout = widening * _distance_limit(profile.layouts, profile.trained, usual)
        ranges["layout"] = [None, round(max(layout, _LAYOUT_FLOOR), 4)]
    return ranges


def size_ranges(widths: Floats, heights: Floats) -> dict[str, Range]:
    def widened(values: Floats) -> Range:
        least = float(values.min())
        most = float(values.max())
        factor = math.exp(_SIZE_MARGIN + _SIZE_SPREAD * math.log(most / least))
        return [round(least / factor, 3), round(most * factor, 3)]

    return {
        "width": widened(widths),
        "height": widened(heights),
        "aspect": widened(widths / heights),
    }


def _levels(frame: Frame) -> list[float]:
    """Return the frame's value for each of the FrameLimits."""
    names = "highlights", "unsaturated", "grey_levels", "variation"
    return [min(frame.size_wh), *(frame.measures[name] for name in names)]


def _nearness(to_known: Floats) -> Floats:
    """Return each row's mean distance to its few nearest, so that one odd image excuses nothing."""
    return np.asarray(np.sort(to_known)[:, :_NEAREST].mean(axis=1))


def _distance_limit(points: Floats, trained: int, is_usual: NDArray[np.bool_]) -> float:
    """Return how far a usable frame may lie from the known ones."""
    between = distances(points, points)
    np.fill_diagonal(between, np.inf)
    among_all = _nearness(between[is_usual])
    limit = max(_OVER_MEDIAN * np.median(among_all), _OVER_TAIL * np.quantile(among_all, 0.95))
    # Training images may be near-duplicates. Held-out ones show how far a new part lies.
    held_out = _nearness(between[trained:, :trained])
    if is_usual[trained:].sum() >= _NEAREST:
        held_out = held_out[is_usual[trained:]]
    if len(held_out):
        limit = max(limit, _OVER_TAIL * np.quantile(held_out, 0.9))
    return float(limit)
