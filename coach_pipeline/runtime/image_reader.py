"""Opens images by a model's own rule, and warns where that loses something."""

from collections.abc import Callable
from typing import Any, Protocol

from PIL import Image

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.manifest import require_number
from coach_pipeline.runtime.model_folder import ModelFolder, log
from coach_pipeline.vision.deep_images import FULL_DEPTH
from coach_pipeline.vision.images import Decoded, ImageSource, decode, name_of_source

_BLACK = 32  # Of 255. Twelve bits that are read as sixteen stay under half of it.


class DatasetImage(Protocol):
    @property
    def path(self) -> str: ...

    def read(self) -> bytes: ...


class ImageReader:
    def __init__(self, folder: ModelFolder) -> None:
        self.bit_depth = folder.manifest.parse(folder.path, _bit_depth)
        self._warned: set[str] = set()

    def open(self, source: ImageSource, name: str | None = None) -> Image.Image:
        name = name or name_of_source(source)
        decoded = self._decoded(source, name)
        if decoded.has_more_pages:
            raise InputError(
                f"Cannot judge {name}: it has several pages or frames. Save each as a file."
            )
        return decoded.image

    def _decoded(self, source: ImageSource, name: str) -> Decoded:
        decoded = decode(source, name, self.bit_depth)
        peak, depth = decoded.peak, decoded.depth
        if peak and peak >> (depth - 8) < _BLACK and depth > 8:
            self._warn_once("comes out almost black", name, peak, depth)
        elif peak and peak >> depth:
            self._warn_once("has its highlights clipped", name, peak, depth)
        return decoded

    def opener(self, sample: DatasetImage) -> Callable[[], Image.Image]:
        """Open it by the model's bit depth, and as training does: by its first page."""
        return lambda: self._decoded(sample.read(), sample.path).image

    def _warn_once(self, effect: str, name: str, peak: int, depth: int) -> None:
        if effect not in self._warned:
            self._warned.add(effect)
            log.warning(
                f"This model reads 16-bit images as having {depth} bits, so {name} {effect}: its "
                f"brightest value is {peak}. Check the camera's pixel format, or train on such "
                "images, with `bit_depth`."
            )


def _bit_depth(fields: dict[str, Any]) -> int | None:
    if (depth := fields.get("bit_depth")) is not None:
        require_number("bit_depth", depth, 8, FULL_DEPTH)
    return depth
