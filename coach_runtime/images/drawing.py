"""Boxes and heat maps on pictures."""

import math
import zlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

# Okabe and Ito's palette, which people with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7A6F00")


def colour_of(category_id: int | str) -> str:
    number = category_id if isinstance(category_id, int) else zlib.crc32(category_id.encode())
    return COLOURS[number % len(COLOURS)]


def shrunk(image: Image.Image, longest_side: int) -> tuple[Image.Image, float]:
    """Return the picture resized to that longest side, and the scale."""
    scale = longest_side / max(image.size)
    size = (math.ceil(image.width * scale), math.ceil(image.height * scale))
    return image.resize(size, Image.Resampling.BICUBIC, reducing_gap=2), scale


def draw_box(
    picture: Image.Image, box_xyxy: Sequence[float], colour: str, caption: str | None = None
) -> None:
    """Draw a box with its caption, or a thin one if it has none."""
    left, top, right, bottom = (min(max(value, -1e5), 1e5) for value in box_xyxy)
    if right <= left or bottom <= top:
        return
    pen = ImageDraw.Draw(picture)
    pen.rectangle((left, top, right, bottom), outline=colour, width=3 if caption else 1)
    caption = " ".join((caption or "").split())[:80]
    if caption:
        corner = (min(left, picture.width - pen.textlength(caption, _font())), max(top - 20, 0))
        pen.rectangle(pen.textbbox(corner, caption, _font()), fill=colour, outline=colour, width=2)
        pen.text(corner, caption, "white", _font())


def contact_sheet(pictures: Sequence[Image.Image], columns: int, side: int) -> Image.Image:
    tiles = [shrunk(picture, side)[0] for picture in pictures]
    columns = min(len(tiles), columns)
    width, height = (max(sides) + 4 for sides in zip(*(tile.size for tile in tiles), strict=True))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width + 2, index // columns * height + 2))
    return sheet


def with_heatmap(picture: Image.Image, heat: NDArray[Any]) -> Image.Image:
    """Return a copy that is red where `heat` reaches 1, and untouched where it is 0."""
    opacity = Image.fromarray((170 * heat.clip(0, 1)).astype(np.uint8))
    opacity = opacity.resize(picture.size, Image.Resampling.BILINEAR)
    return Image.composite(Image.new("RGB", picture.size, "#FF2A00"), picture, opacity)


def enlarged(patch_map: NDArray[Any], size_wh: tuple[int, int]) -> NDArray[np.float32]:
    """Return a map of patches as a heat map of that size."""
    image = Image.fromarray(np.asarray(patch_map, np.float32))
    return np.array(image.resize(size_wh, Image.Resampling.BILINEAR))


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(18)
