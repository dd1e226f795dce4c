"""Synthetic faults of a camera, a lamp, a cable or a belt, applied to a real frame."""

import io
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from coach_runtime.images.decoding import open_image

Chance = np.random.Generator
Degradation = Callable[[Image.Image, Chance], Image.Image]


def _defocused(image: Image.Image, chance: Chance, share: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(share * image.width))


def _motion_blurred(image: Image.Image, chance: Chance, share: float, axis: int) -> Image.Image:
    radius = share * image.size[axis] / 2
    return image.filter(ImageFilter.BoxBlur((0, radius) if axis else (radius, 0)))


def _noisy(image: Image.Image, chance: Chance, sigma: float) -> Image.Image:
    pixels = np.asarray(image) + chance.normal(0, sigma, (image.height, image.width, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _belt(image: Image.Image, chance: Chance) -> Image.Image:
    grain = chance.normal(110, 25, (image.height // 2, image.width // 2)).clip(0, 255)
    belt = Image.fromarray(grain.astype(np.uint8))
    return belt.resize(image.size, Image.Resampling.BILINEAR).convert("RGB")


def _another_product(image: Image.Image, chance: Chance, photos: Sequence[Path]) -> Image.Image:
    return open_image(photos[int(chance.integers(len(photos)))]).resize(image.size)


def _shifted(image: Image.Image, chance: Chance, share: float) -> Image.Image:
    frame = _belt(image, chance)
    frame.paste(image, (round(share * image.width), 0))
    return frame


def _middle(image: Image.Image, chance: Chance, share: float) -> Image.Image:
    left, top = (side * (1 - share) / 2 for side in image.size)
    return image.resize(image.size, box=(left, top, image.width - left, image.height - top))


def _as_jpeg(image: Image.Image, quality: int) -> bytes:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=quality)
    return content.getvalue()


def _half_a_jpeg(image: Image.Image, chance: Chance) -> Image.Image:
    content = _as_jpeg(image, 90)
    return open_image(content[: len(content) // 2] + b"\xff\xd9")


def _unfilled_bmp(image: Image.Image, chance: Chance, share: float) -> Image.Image:
    content = io.BytesIO()
    image.save(content, "BMP")
    whole = content.getvalue()
    return open_image(whole[: round(len(whole) * (1 - share))].ljust(len(whole), b"\0"))


def _exposed(image: Image.Image, chance: Chance, gain: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(gain)


def _covered(image: Image.Image, chance: Chance, shade: int) -> Image.Image:
    """A soft disc over about a quarter of the frame, as a glove or a glare would be."""
    mask, side = Image.new("L", image.size), (image.width * image.height) ** 0.5
    centre = chance.uniform(0.3, 0.7, 2) * image.size
    ImageDraw.Draw(mask).circle(centre.tolist(), 0.28 * side, 255)
    cover = _noisy(Image.new("RGB", image.size, (shade,) * 3), chance, 2)
    return Image.composite(cover, image, mask.filter(ImageFilter.BoxBlur(0.02 * side)))


def _torn(image: Image.Image, chance: Chance) -> Image.Image:
    frame = image.copy()
    lower = (0, image.height // 2, *image.size)
    frame.paste(ImageChops.offset(image, image.width // 3, 0).crop(lower), lower)
    return frame


def _tinted(image: Image.Image, chance: Chance) -> Image.Image:
    pixels = np.asarray(image) * [1.2, 1, 0.5]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def common(others: Sequence[Sequence[Path]]) -> dict[str, Degradation]:
    """The usual faults. `others` has photos of each of two other products."""
    first, second = others
    return {
        "defocus of 1.5%": partial(_defocused, share=0.015),
        "defocus of 4%": partial(_defocused, share=0.04),
        "motion blur of 10%": partial(_motion_blurred, share=0.1, axis=0),
        "an empty belt": _belt,
        "another product": partial(_another_product, photos=first),
        "a third product": partial(_another_product, photos=second),
        "half out of the frame": partial(_shifted, share=0.5),
        "the middle third": partial(_middle, share=1 / 3),
        "noise of sigma 40": partial(_noisy, sigma=40),
        "half a JPEG": _half_a_jpeg,
        "a BMP half of zeros": partial(_unfilled_bmp, share=0.5),
    }


MILDER: dict[str, Degradation] = {
    "defocus of 0.5%": partial(_defocused, share=0.005),
    "defocus with sensor noise": lambda image, chance: _noisy(
        _defocused(image, chance, 0.015), chance, 3
    ),
    "upright motion blur of 5%": partial(_motion_blurred, share=0.05, axis=1),
    "noise of sigma 15": partial(_noisy, sigma=15),
    "40% of the light": partial(_exposed, gain=0.4),
    "twice the light": partial(_exposed, gain=2),
    "a fogged lens": lambda image, chance: ImageEnhance.Contrast(image).enhance(0.35),
    "a yellow lamp": _tinted,
    "a quarter covered": partial(_covered, shade=70),
    "a glare": partial(_covered, shade=255),
    "a quarter out of the frame": partial(_shifted, share=0.25),
    "the middle 60%": partial(_middle, share=0.6),
    "a BMP with 10% of zeros": partial(_unfilled_bmp, share=0.1),
    "a torn frame": _torn,
    "JPEG quality 5": lambda image, chance: open_image(_as_jpeg(image, 5)),
    "an eighth of the pixels across": lambda image, chance: image.reduce(8).resize(
        image.size, Image.Resampling.NEAREST
    ),
    "half the size": lambda image, chance: image.reduce(2),
    "upside down": lambda image, chance: image.rotate(180),
    "a negative": lambda image, chance: ImageOps.invert(image),
}
