"""Images with more than 8 bits a sample."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

FULL_DEPTH = 16
_NATIVE = "L" if sys.byteorder == "little" else "B"
_OTHER_BYTE = {"B": "L", "L": "B"}


class DeepPixels(NamedTuple):
    values: NDArray[Any]  # Upright: (height, width), or (height, width, 3).
    declared_bits: int = FULL_DEPTH

    def depth(self, bit_depth: int | None) -> int:
        """Return the bits in use. A model with no `bit_depth` ignores those that are declared."""
        return min(bit_depth, self.declared_bits) if bit_depth else FULL_DEPTH

    def to_8_bits(self, depth: int) -> Image.Image:
        return Image.fromarray(np.minimum(self.values >> (depth - 8), 255).astype(np.uint8))


def read_deep(image: Image.Image, reopen: Callable[[], Image.Image] | None) -> DeepPixels | None:
    """Return the pixels, or None for an 8-bit image. The image must not be loaded yet."""
    if image.mode.startswith(("I", "F")):
        bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (FULL_DEPTH,))[0]
        values = np.asarray(ImageOps.exif_transpose(image))
        if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
            raise ValueError("its pixels are neither 8-bit nor 16-bit")
        return DeepPixels(values, min(max(bits, 8), FULL_DEPTH))
    tiles = getattr(image, "tile", ())
    if not (reopen and tiles and all(_for_low_bytes(tile.args) for tile in tiles)):
        return None
    # Pillow keeps the high byte of 16-bit colour. Told the other byte order, it keeps the low one.
    with reopen() as again:
        again.tile = [tile._replace(args=_for_low_bytes(tile.args)) for tile in tiles]  # type: ignore[attr-defined]
        high, low = (np.asarray(ImageOps.exif_transpose(one))[..., :3] for one in (image, again))
    return DeepPixels(high.astype(np.uint16) << 8 | low)


def _for_low_bytes(arguments: Any) -> Any:
    """Return a decoder's arguments with the byte order swapped, if they are for 16-bit colour."""
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if not (isinstance(mode, str) and mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")):
        return None
    swapped = mode[:-1] + _OTHER_BYTE[mode[-1].replace("N", _NATIVE)]
    return (swapped, *arguments[1:]) if isinstance(arguments, tuple) else swapped
