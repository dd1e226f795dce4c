"""Chooses how long to train."""

import math
from dataclasses import dataclass

from coach_pipeline.contract.recipes.compact import CompactParams

# By preset: views of each image, the fewest views in all, and minutes.
_PRESETS = {"fast": (20, 1000, 4), "balanced": (80, 4000, 13), "best": (240, 12_000, 60)}
_MAX_VIEWS = 2_000_000
_LARGE_DATASET, _MORE_TIME = 1500, 0.4  # So many images, or more, get this share more time.
# The export and the evaluation take these seconds, or this share of a short limit.
_RESERVED_SECONDS, _RESERVED_SHARE = 60, 0.4


@dataclass(frozen=True)
class Schedule:
    epochs: int
    epoch_size: int
    minutes: float  # 0 for no limit.

    @property
    def training_seconds(self) -> float | None:
        seconds = 60 * self.minutes
        return seconds - min(_RESERVED_SECONDS, _RESERVED_SHARE * seconds) or None

    def __str__(self) -> str:
        limit = f", or as many as fit a time_limit of {self.minutes:g} minutes"
        return f"{self.epochs} epochs of {self.epoch_size:,} views{limit * bool(self.minutes)}"


def make_schedule(images: int, params: CompactParams) -> Schedule:
    each, fewest, minutes = _PRESETS[params.preset]
    views = min(max(each * images, fewest), _MAX_VIEWS)
    # By the default number of epochs, so that asking for more of them trains for longer.
    size = math.ceil(views / CompactParams().num_epochs / params.batch_size) * params.batch_size
    limit = params.time_limit
    if limit is None:
        limit = round(minutes * (1 + _MORE_TIME * min(images / _LARGE_DATASET, 1)))
    return Schedule(params.num_epochs, params.epoch_size or size, limit)
