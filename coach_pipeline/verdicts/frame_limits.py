"""Tells a frame that shows no part, such as a dead lamp's, from the images that a model knows."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from typing import Any, Self

import numpy as np

from coach_pipeline.contract.manifest import require_number
from coach_pipeline.verdicts.frames import Frame

# A limit is this share of the training images' low percentile, which one bad image cannot move.
_SHARES, _LOW = (0.25, 0.3, 0.5, 0.3, 1), 2
# Where every training image has a large defect, a good part has far less contrast than any.
_MAX_CONTRAST = 12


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
        measured = [astuple(_measure(frame)) for frame in frames]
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

    def fault(self, measured: Frame) -> str | None:
        """Why it cannot be judged, if so."""
        frame = _measure(measured)
        if frame.short_side < self.short_side:
            return "The frame is only {} x {} pixels. Check the camera.".format(*measured.size_wh)
        if frame.brightness < self.brightness:
            return (
                f"The frame is black or far too dark: its highlights are at {frame.brightness:g} "
                f"of 255, and it needs {self.brightness:g}. Check the lamp and the exposure."
            )
        if frame.unsaturated < self.unsaturated:
            return (
                f"The frame is blown out: {1 - frame.unsaturated:.0%} of it is white. Check the "
                "lamp and the exposure."
            )
        if frame.contrast < self.contrast or frame.variation < self.variation:
            return "The frame is blank. Check the camera, and that the part is in view."
        return None


def _measure(frame: Frame) -> FrameLimits:
    names = "highlights", "unsaturated", "grey_levels", "variation"
    return FrameLimits(min(frame.size_wh), *(frame.measures[name] for name in names))
