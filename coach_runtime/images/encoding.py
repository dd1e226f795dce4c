"""A camera's frames: from PyAV to pixels, and from those to a file."""

import io
from typing import Any

import numpy as np
from PIL import Image

from coach_runtime.images.decoding import FULL_DEPTH, DeepPixels

Picture = Image.Image | DeepPixels


def picture_of(frame: Any) -> Picture:
    """Return PyAV's frame upright. One of over 8 bits keeps them, for the model's `bit_depth`."""
    layout = frame.format
    bits = _bits_of(layout)
    if bits <= 8:
        image: Image.Image = frame.to_image()
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image
    is_grey = len(layout.components) == 1
    pixels = frame.to_ndarray(format="gray16le" if is_grey else "rgb48le") >> (FULL_DEPTH - bits)
    return DeepPixels(np.rot90(pixels, round(frame.rotation / 90)), bits, fills_range=True)


def encode_losslessly(picture: Picture) -> tuple[bytes, str]:
    """Return a file that decodes to the same pixels, and its format."""
    if isinstance(picture, DeepPixels):  # Of the usual formats, only this says how many bits.
        height, width, *colour = picture.values.shape
        header = f"P{6 if colour else 5} {width} {height} {2**picture.declared_bits - 1}\n"
        return header.encode() + picture.values.astype(">u2").tobytes(), "PPM"
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue(), "PNG"


def _bits_of(layout: Any) -> int:
    deepest: int = (
        layout.bits_per_pixel if layout.is_bayer else max(c.bits for c in layout.components)
    )
    return min(deepest, FULL_DEPTH)
