"""The one way that coach reads an image, for checking, training and inference alike."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from coach_pipeline.contract.errors import InputError, TooLarge
from coach_pipeline.contract.manifest import require_number

ImageSource = str | os.PathLike[str] | bytes | Image.Image | NDArray[Any]

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp"}
IMAGE_SUFFIXES |= {".pgm", ".ppm", ".gif", ".jp2", ".avif"}

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
# Pillow hands some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF", "JPEG2000", "AVIF")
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
        """A square has no height, so its manifests and cache keys are those of earlier releases."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def apply(self, image: Image.Image) -> NDArray[np.uint8]:
        """Returns pixels of shape (height, width, 3)."""
        return np.array(image.resize(self.size_wh, _FILTERS[self.resample]))


def open_image(source: ImageSource, name: str | None = None) -> Image.Image:
    """Decode to 8-bit RGB, turned upright by its EXIF orientation, as image viewers show it."""
    if name is None:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the image"
    with _explaining(name):
        if isinstance(source, np.ndarray):
            return _upright_rgb(_from_array(source))
        if isinstance(source, Image.Image):
            return _upright_rgb(source)
        file = io.BytesIO(source) if isinstance(source, bytes) else os.fspath(source)
        with Image.open(file, formats=_FORMATS) as image:
            return _upright_rgb(image)


def read_header(content: bytes) -> tuple[str, tuple[int, int]]:
    """Its format and its size as stored, with no pixel decoded."""
    with _explaining("the image"), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        return image.format or "", image.size


def glance(content: bytes, name: str) -> tuple[tuple[int, int], Image.Image]:
    """What `open_image` would give: its size, and the picture itself, perhaps much smaller.

    It fails where that would. A JPEG is read to its end, but several times faster.
    """
    with _explaining(name), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        width, height = image.size
        if not image.draft(None, (64, 64)):
            return (upright := _upright_rgb(image)).size, upright
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (height, width) if is_turned else (width, height), _upright_rgb(image)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise InputError(
            f"Cannot read {name}: it is not an image. Use one of {', '.join(_FORMATS)}."
        ) from error
    except Image.DecompressionBombError as error:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0) // 10**6
        raise TooLarge(
            f"Cannot read {name}: it has over {limit} megapixels. Cut it into smaller images."
        ) from error
    except (OSError, ValueError, TypeError, SyntaxError, EOFError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {reason}. Replace it or leave it out.") from error


def _from_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype == np.uint16:
        array = (array >> 8).astype(np.uint8)
    if array.dtype != np.uint8 or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise ValueError(
            "an array must be uint8 or uint16, shaped (height, width) or (height, width, 3 or 4), "
            f"not {array.dtype} {array.shape}"
        )
    return Image.fromarray(array)


def _upright_rgb(image: Image.Image) -> Image.Image:
    if 0 in image.size:
        raise ValueError("it has no pixels")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep images at 255, which turns most of them white.
        deep = np.asarray(image)
        if image.mode == "F" or deep.min() < 0 or deep.max() > 0xFFFF:
            raise ValueError("its pixels are neither 8-bit nor 16-bit")
        image = Image.fromarray((deep >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
