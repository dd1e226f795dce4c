"""Synthetic defects on good parts, to judge a model by when there are no real ones."""

import numpy as np
from PIL import Image, ImageDraw

from coach_pipeline.contract.labels import Sample


def with_defect(sample: Sample) -> Image.Image:
    """A scratch or a spot near the middle, where the part most likely is. Seeded by the image."""
    image, rng = sample.open().copy(), np.random.default_rng(int(sample.sha256[:16], 16))
    side, centre = np.sqrt(image.width * image.height), rng.uniform(0.3, 0.7, 2) * image.size
    there = np.array(image.getpixel(tuple(centre.astype(int).tolist())))
    shift = rng.uniform(50, 90) * (1 if there.mean() < 110 else -1)
    colour = tuple((there + shift).clip(0, 255).astype(int).tolist())
    pen, turns = ImageDraw.Draw(image), np.linspace(0, 2 * np.pi, 10, endpoint=False)
    if rng.random() < 0.5:
        headings = rng.uniform(0, np.pi) + rng.normal(0, 0.3, 6)
        path = (0.03 * side * np.column_stack([np.cos(headings), np.sin(headings)])).cumsum(axis=0)
        points = centre + path - path.mean(axis=0)
        pen.line(points.ravel().tolist(), colour, width=max(round(0.008 * side), 1))
    else:
        radii = 0.03 * side * rng.uniform(0.6, 1.3, (len(turns), 1))
        points = centre + radii * np.column_stack([np.cos(turns), np.sin(turns)])
        pen.polygon(points.ravel().tolist(), colour)
    return image
