"""Synthetic defects of several kinds, drawn on photos of good parts."""

import math
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from coach_pipeline.tasks.inspection.synthetic_defects import Point, blob, stroke

Box = tuple[int, int, int, int]
# It draws its shape in white on a mask, and returns what shows through. Lengths are in `unit`s.
Painter = Callable[[Image.Image, Image.Image, Point, float, np.random.Generator], Image.Image]


def with_defect(photo: Image.Image, kind: str, seed: int) -> tuple[Image.Image, Box]:
    """Return a copy with one defect of that kind, and the defect's box."""
    rng = np.random.default_rng([seed, list(KINDS).index(kind)])
    centre = rng.uniform(0.15, 0.85, 2) * photo.size
    unit = np.sqrt(photo.width * photo.height) / 100
    mask = Image.new("L", photo.size)
    fill = KINDS[kind](photo, mask, centre, unit, rng)
    box = mask.getbbox()
    assert box
    return Image.composite(fill, photo, mask.filter(ImageFilter.GaussianBlur(1))), box


def _paint(
    photo: Image.Image, mask: Image.Image, centre: Point, unit: float, rng: np.random.Generator
) -> Image.Image:
    ImageDraw.Draw(mask).polygon(blob(centre, rng.uniform(2, 4) * unit, rng), 255)
    return Image.new("HSV", photo.size, (int(rng.integers(256)), 170, 170)).convert("RGB")


def _scratch(
    photo: Image.Image, mask: Image.Image, centre: Point, unit: float, rng: np.random.Generator
) -> Image.Image:
    points = stroke(centre, rng.uniform(15, 30) * unit, 0.1, rng)
    ImageDraw.Draw(mask).line(points, 255, math.ceil(0.6 * unit), "curve")
    return photo.point(lambda level: level + 90)


def _fibre(
    photo: Image.Image, mask: Image.Image, centre: Point, unit: float, rng: np.random.Generator
) -> Image.Image:
    points = stroke(centre, rng.uniform(20, 40) * unit, 0.8, rng)
    ImageDraw.Draw(mask).line(points, 255, math.ceil(0.6 * unit), "curve")
    return Image.new("RGB", photo.size, (20, 20, 20))


def _chip(
    photo: Image.Image, mask: Image.Image, centre: Point, unit: float, rng: np.random.Generator
) -> Image.Image:
    ImageDraw.Draw(mask).polygon(blob(centre, rng.uniform(2, 4) * unit, rng), 255)
    grain = rng.normal(200, 40, (photo.height // 4, photo.width // 4)).clip(0, 255)
    return Image.fromarray(grain.astype(np.uint8)).resize(photo.size).convert("RGB")


KINDS: dict[str, Painter] = {"paint": _paint, "scratch": _scratch, "fibre": _fibre, "chip": _chip}
