"""A dataset's images, as a model reads them on the line."""

import math
from functools import partial
from typing import Any

from PIL import Image

from coach_pipeline.runtime.image_model import Opener
from coach_pipeline.runtime.image_reader import ImageReader
from coach_pipeline.vision.frames import FrameLimits
from coach_pipeline.vision.labels import Sample, Split

_MEASURED_IMAGES = 100


def describe_images(train: Split) -> dict[str, Any]:
    """Fields for the manifest."""
    spread = train.samples[:: math.ceil(len(train.samples) / _MEASURED_IMAGES)]
    limits = FrameLimits.of(sample.open() for sample in spread)
    return {"bit_depth": train.bit_depth} | limits.as_fields()


def opener(reader: ImageReader, sample: Sample) -> Opener:
    """By the model's bit depth, which need not be this dataset's."""
    return partial(_open, reader, sample)


def _open(reader: ImageReader, sample: Sample) -> Image.Image:
    return reader.open(sample.read(), sample.path)
