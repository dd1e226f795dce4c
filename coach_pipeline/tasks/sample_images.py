"""A dataset's images, as a model reads them on the line."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coach_pipeline.drift.reference import profile_of_samples
from coach_pipeline.runtime.image_model import ImageModel
from coach_pipeline.vision.frames import FrameLimits
from coach_pipeline.vision.labels import Split

_MEASURED_IMAGES = 100


def describe_images(train: Split) -> dict[str, Any]:
    """Fields for the manifest."""
    spread = train.samples[:: math.ceil(len(train.samples) / _MEASURED_IMAGES)]
    limits = FrameLimits.of(sample.open() for sample in spread)
    return {"bit_depth": train.bit_depth} | limits.as_fields()


def write_profile(model: ImageModel, splits: Mapping[str, Split], path: Path) -> None:
    profile_of_samples(model, splits["train"].samples, splits["valid"].samples).write(path)
