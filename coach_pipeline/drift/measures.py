"""What is measured of each image. Beside a model's own work, it takes next to no time."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_pipeline.contract.errors import InputError
from coach_pipeline.runtime.image_model import ImageModel, Opener
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.vision.inspections import Inspection

Floats = NDArray[np.float32]

_LINES = 24  # Rows, and as many columns. They keep their pixels, so that a slight blur shows.
_COARSE = 4  # Sharpness compares neighbours with pixels this far apart.
_ROUNDING_NOISE = 0.5  # The energy that rounding to whole grey levels adds to a second difference.
_TEXTURE_SIDE, _TEXTURE_LEVELS = 128, 4
_COLOUR_WEIGHT = 4  # In grey images it never varies, so nothing else gives it a scale.


class Measures(NamedTuple):
    brightness: float  # The first three are logarithms, so a change is a difference.
    contrast: float
    sharpness: float
    width: int
    height: int
    score: float  # NaN for a frame that was not judged.
    embedding: Floats | None


def measure(image: Image.Image, result: Inspection | None = None) -> Measures:
    """A bad frame's result has no score and no embedding, and its pixels still count."""
    width, height = image.size
    rows, columns = (
        np.asarray(image.resize(size, Image.Resampling.NEAREST).convert("L"), np.float32)
        for size in ((width, _LINES), (_LINES, height))
    )
    lines = np.ascontiguousarray(rows.T), columns  # Each runs downwards, so its slices are quick.
    pixels = np.concatenate(lines).ravel()
    level = float(pixels.sum()) / pixels.size
    mean, spread = level + 1, math.sqrt(_mean_square(pixels - level)) + 0.5
    fine, coarse = (sum(_energy(some, step) for some in lines) for step in (1, _COARSE))
    looks = math.log(mean), math.log(spread / mean), math.log(fine / coarse) / 2, width, height
    if result is None:
        return Measures(*looks, math.nan, texture(image))
    if result.score is None:
        return Measures(*looks, math.nan, None)
    embedding = texture(image) if result._embedding is None else result._embedding
    return Measures(*looks, result.score, embedding)


def measure_all(model: ImageModel, openers: Iterable[Opener]) -> Iterator[Measures | InputError]:
    """In order. The model judges every image that can be read, however dark or blank."""
    session = model.sessions.get(model.sessions.batch_calls)

    def one(opener: Opener) -> Measures | InputError:
        try:
            image = opener()
        except InputError as error:
            return error
        return measure(image, model._judge(session, image))

    return prefetched(one, openers, 4, session.calls)


def _mean_square(values: Floats) -> float:
    return float(np.vdot(values, values)) / max(values.size, 1)


def _energy(lines: Floats, step: int) -> float:
    slope = lines[step:] - lines[:-step]
    return max(_mean_square(slope[step:] - slope[:-step]) - _ROUNDING_NOISE, _ROUNDING_NOISE / 10)


def texture(image: Image.Image) -> Floats:
    """In place of an embedding: the colour, and the response to edges and spots at four scales."""
    small = image.resize((_TEXTURE_SIDE,) * 2, Image.Resampling.BOX)
    colours = np.asarray(small, np.float32) + 4
    grey = colours.mean(axis=2)
    grey /= grey.mean()
    values = [*_COLOUR_WEIGHT * np.log(colours.mean(axis=(0, 1)) / colours.mean())]
    for _ in range(_TEXTURE_LEVELS):
        centre, right, below = grey[1:-1, 1:-1], grey[1:-1, 2:], grey[2:, 1:-1]
        spots = 4 * centre - right - below - grey[1:-1, :-2] - grey[:-2, 1:-1]
        edges = [abs(centre - other) for other in (right, below, grey[2:, 2:], grey[2:, :-2])]
        maps = np.stack([*edges, spots.clip(min=0), -spots.clip(max=0)]).reshape(6, -1)
        squares = np.square(maps)
        moments = (
            maps.mean(axis=1),
            squares.mean(axis=1) ** 0.5,
            np.square(squares).mean(axis=1) ** 0.25,
        )
        values += [*np.log(np.concatenate(moments) + 1e-3)]
        grey = grey.reshape(len(grey) // 2, 2, -1, 2).mean(axis=(1, 3))
    return np.array(values, np.float32)
