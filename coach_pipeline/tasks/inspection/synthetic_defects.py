"""Scratches and spots that are drawn on good parts, where there are no faulty ones to test on."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from coach_pipeline.contract.labels import Sample

Point = NDArray[np.float64]


def with_defect(sample: Sample) -> Image.Image:
    """Draw a synthetic scratch or spot near the middle, where the part most likely is."""
    image = sample.open().copy()
    rng = np.random.default_rng(int(sample.sha256[:16], 16))
    side = np.sqrt(image.width * image.height)
    centre = rng.uniform(0.3, 0.7, 2) * image.size
    there = np.array(image.getpixel(tuple(centre.astype(int).tolist())))
    shift = rng.uniform(50, 90) * (1 if there.mean() < 110 else -1)
    colour = tuple((there + shift).clip(0, 255).astype(int).tolist())
    pen = ImageDraw.Draw(image)
    if rng.random() < 0.5:
        pen.line(stroke(centre, 0.18 * side, 0.3, rng), colour, width=max(round(0.008 * side), 1))
    else:
        pen.polygon(blob(centre, 0.03 * side, rng), colour)
    return image


def stroke(centre: Point, length: float, bend: float, rng: np.random.Generator) -> list[float]:
    """Return the points of a line whose heading wavers by about `bend` radians."""
    headings = rng.uniform(0, np.pi) + rng.normal(0, bend, 6)
    steps = length / len(headings) * np.column_stack([np.cos(headings), np.sin(headings)])
    path = steps.cumsum(axis=0)
    return [*(centre + path - path.mean(axis=0)).flat]


def blob(centre: Point, radius: float, rng: np.random.Generator) -> list[float]:
    """Return the corners of a ragged circle."""
    turns = np.linspace(0, 2 * np.pi, 10, endpoint=False)
    radii = radius * rng.uniform(0.6, 1.3, (len(turns), 1))
    return [*(centre + radii * np.column_stack([np.cos(turns), np.sin(turns)])).flat]
