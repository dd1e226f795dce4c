"""The one way that coach reads an image, of any bit depth, for checking, training and inference."""

import io
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import PurePath
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from PIL.PpmImagePlugin import PpmImageFile

from coach_runtime.errors import InputError, TooLarge, require_number

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".pgm", ".ppm", ".gif", ".jp2", ".avif"}
IMAGE_SUFFIXES |= {".jfif", ".jpe", ".jif", ".pjpeg", ".mpo", ".apng", ".pnm", ".pbm", ".j2k"}
IMAGE_SUFFIXES |= {".jpx", ".jpf", ".dib"}
# Pictures that coach cannot read, and so must name.
UNREAD_SUFFIXES = {".heic", ".heif", ".hif", ".jxl", ".jxr", ".psd", ".tga", ".pcx", ".exr", ".dcm"}
UNREAD_SUFFIXES |= {".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".fits"}

FULL_DEPTH = 16
_NATIVE = "L" if sys.byteorder == "little" else "B"
_OTHER_BYTE = {"B": "L", "L": "B"}
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "DIB", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF")
# Pillow warns at half of the size that it refuses, which an ordinary line scan reaches.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclass(frozen=True)
class Preprocessing:
    """Stretch the upright RGB image to the input's size. The graph does the normalising."""

    size: int  # The width, and the height of a square.
    resample: Literal["bilinear", "bicubic"]
    height: int | None = None

    def __post_init__(self) -> None:
        for side in self.size_wh:
            require_number("size", side, 1, 8192)
        if self.resample not in _FILTERS:
            raise ValueError(f"resample must be one of {', '.join(_FILTERS)}")

    @property
    def size_wh(self) -> tuple[int, int]:
        return self.size, self.size if self.height is None else self.height

    def as_dict(self) -> dict[str, Any]:
        """Return the stored form. A square has no height, as in earlier releases' cache keys."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def apply(self, image: Image.Image) -> NDArray[np.uint8]:
        """Return pixels of shape (height, width, 3)."""
        return np.array(image.resize(self.size_wh, _FILTERS[self.resample]))


class Decoded(NamedTuple):
    image: Image.Image  # 8-bit RGB, upright.
    has_more_pages: bool = False
    peak: int | None = None  # A deep image's brightest value.
    depth: int = 8  # The bits that were scaled to 8.


class DeepPixels(NamedTuple):
    values: NDArray[Any]  # Upright: (height, width), or (height, width, 3).
    declared_bits: int = FULL_DEPTH
    fills_range: bool = False  # Whether a model with no `bit_depth` goes by those bits too.

    def depth(self, bit_depth: int | None) -> int:
        """Return the bits in use."""
        if bit_depth or self.fills_range:
            return min(bit_depth or FULL_DEPTH, self.declared_bits)
        return FULL_DEPTH

    def to_8_bits(self, depth: int) -> Image.Image:
        return Image.fromarray(np.minimum(self.values >> (depth - 8), 255).astype(np.uint8))


ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any] | DeepPixels


def open_image(
    source: ImageSource, name: str | None = None, bit_depth: int | None = None
) -> Image.Image:
    """Decode to 8-bit RGB, turned upright by its EXIF orientation, as image viewers show it."""
    return decode(source, name, bit_depth).image


def decode(source: ImageSource, name: str | None = None, bit_depth: int | None = None) -> Decoded:
    """Decode an image. `bit_depth` is how many of 16 bits are in use: by default, all."""
    with _as_input_errors(name or name_of_source(source)):
        if isinstance(source, DeepPixels):
            return _from_deep(source, bit_depth)
        if isinstance(source, np.ndarray):
            return _from_array(source, bit_depth)
        if isinstance(source, Image.Image):
            return _from_image(source, None, bit_depth)
        with _open(source) as image:
            return _from_image(image, partial(_open, source), bit_depth)


def name_of_source(source: ImageSource) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"


def read_header(content: bytes) -> tuple[str, tuple[int, int]]:
    """Return an image's format and its size as stored, without decoding a pixel."""
    with _as_input_errors("the image"), _open(content) as image:
        return image.format or "", image.size


def glance(content: bytes, name: str) -> tuple[tuple[int, int], Decoded]:
    """Return an image's full size, and a picture of it that may be much smaller.

    It fails where `decode` would. A JPEG is read to its end, but several times faster. A deep image
    is scaled by its own range, and `depth` is what its file declares.
    """
    with _as_input_errors(name), _open(content) as image:
        width, height = image.size
        if image.draft(None, (64, 64)):
            is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            size = (height, width) if is_turned else (width, height)
            return size, Decoded(_upright_rgb(image))
        has_more_pages = _has_more_pages(image)
        deep = read_deep(image, partial(_open, content))
        if not deep:
            upright = _upright_rgb(image)
            return upright.size, Decoded(upright, has_more_pages)
        peak = int(deep.values.max())
        upright = deep.to_8_bits(max(peak.bit_length(), 8))
        return upright.size, Decoded(upright, has_more_pages, peak, deep.declared_bits)


def _open(source: str | os.PathLike[str] | bytes) -> Image.Image:
    file = io.BytesIO(source) if isinstance(source, bytes) else os.fspath(source)
    return Image.open(file, formats=_FORMATS)


def _from_array(array: NDArray[Any], bit_depth: int | None) -> Decoded:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_shape = array.ndim == 2 or array.shape[2:] in ((3,), (4,))
    if array.dtype not in (np.uint8, np.uint16) or not has_shape:
        raise ValueError(
            "an array must be uint8 or uint16, shaped (height, width) or (height, width, 3 or 4), "
            f"not {array.dtype} {array.shape}"
        )
    if array.dtype == np.uint16 and array.size:
        return _from_deep(DeepPixels(array[..., :3] if array.ndim == 3 else array), bit_depth)
    return _from_image(Image.fromarray(array.astype(np.uint8, copy=False)), None, None)


def _from_image(
    image: Image.Image, reopen: Callable[[], Image.Image] | None, bit_depth: int | None
) -> Decoded:
    if 0 in image.size:
        raise ValueError("it has no pixels")
    has_more_pages = bool(reopen) and _has_more_pages(image)
    if deep := read_deep(image, reopen):
        return _from_deep(deep, bit_depth)._replace(has_more_pages=has_more_pages)
    return Decoded(_upright_rgb(image), has_more_pages)


def _from_deep(deep: DeepPixels, bit_depth: int | None) -> Decoded:
    depth = deep.depth(bit_depth)
    return Decoded(deep.to_8_bits(depth).convert("RGB"), False, int(deep.values.max()), depth)


def _has_more_pages(image: Image.Image) -> bool:
    """Tell whether it has several pages. A JPEG's previews and depth maps do not count."""
    return image.format != "MPO" and getattr(image, "is_animated", False)


def _upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _as_input_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        cause = f"it is not an image. Use one of {', '.join(_FORMATS)}"
        suffix = PurePath(name).suffix.lower()
        if suffix in UNREAD_SUFFIXES:
            kind = suffix[1:].upper()
            cause = f"{kind} is not read, so it is left out. Convert it to PNG or JPEG"
        raise InputError(f"Cannot read {name}: {cause}.") from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise TooLarge(
            f"Cannot read {name}: it has over {limit} megapixels. Cut it into smaller images."
        ) from error
    except (OSError, ValueError, TypeError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {reason}. Replace it or leave it out.") from error


def read_deep(image: Image.Image, reopen: Callable[[], Image.Image] | None) -> DeepPixels | None:
    """Return the pixels, or None for an 8-bit image. The image must not be loaded yet."""
    if deep := _read_deep_netpbm(image):
        return deep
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


def _read_deep_netpbm(image: Image.Image) -> DeepPixels | None:
    """Read a PGM or PPM whose maximum is over 255. Pillow would stretch it, or cut it to 8 bits."""
    if not (isinstance(image, PpmImageFile) and image.tile and image.fp and image.mode != "F"):
        return None
    decoder, _, offset, arguments = image.tile[0]
    maximum = arguments[-1] if isinstance(arguments, tuple) else 0
    if maximum <= 255:
        return None
    shape = (image.height, image.width, 3)[: 3 if image.mode == "RGB" else 2]
    count = math.prod(shape)
    image.fp.seek(offset)
    if decoder == "ppm_plain":
        values = np.array(re.sub(rb"#.*", b"", image.fp.read()).split()[:count], np.float64)
    else:
        values = np.frombuffer(image.fp.read(2 * count), ">u2")
    if len(values) < count:
        raise ValueError("image file is truncated")
    bits = maximum.bit_length()
    scaled = values.clip(0, maximum) * np.float32((2**bits - 1) / maximum)
    return DeepPixels(scaled.round().astype(np.uint16).reshape(shape), bits, fills_range=True)


def _for_low_bytes(arguments: Any) -> Any:
    """Return a decoder's arguments with the byte order swapped, if they are for 16-bit colour."""
    mode = arguments[0] if isinstance(arguments, tuple) and arguments else arguments
    if not (isinstance(mode, str) and mode[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")):
        return None
    swapped = mode[:-1] + _OTHER_BYTE[mode[-1].replace("N", _NATIVE)]
    return (swapped, *arguments[1:]) if isinstance(arguments, tuple) else swapped
