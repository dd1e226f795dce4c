"""What every detector does: it batches images, or their tiles, through its graph."""

import math
import os
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.errors import InputError, require_number
from coach_runtime.images.decoding import ImageSource
from coach_runtime.images.detections import Detections
from coach_runtime.images.tiling import Tile, join_tiles, tiles_of
from coach_runtime.models.backend import CPU, TENSORRT, Backend, Backends
from coach_runtime.models.detector_graph import NO_LIMIT, DetectorDescription
from coach_runtime.models.devices import prefetched
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.image_model import ImageModel, Opener, require_read
from coach_runtime.models.prompts import (
    ImagePrompt,
    MinConfidence,
    PromptBatch,
    choose_classes,
    prompt_texts,
)
from coach_runtime.verdicts.operating_point import DetectorPrediction
from coach_runtime.verdicts.results import DetectorVerdict

_GPU_BATCHES = 4  # A GPU's batch, as a multiple of the CPU's.
_KEPT_PROMPTS = 64
_NEAR_MISS = 0.5  # A part's score looks at candidates from this share of their threshold up.
_UNLIKE = 2  # A side this many times longer or shorter than any in training.
# For a model that records no sizes: these are past what stretching to a square can take.
_MAX_ASPECT = 4
_MAX_SHRINK = 16

Request = tuple[Opener, PromptBatch]  # How to open an image, and what to ask of it.


@dataclass(frozen=True)
class TileInput:
    """One tile of an image, or the whole of a small one, ready for the graph."""

    prompts: PromptBatch
    pixels: NDArray[np.uint8]
    box: Tile
    all_boxes: Sequence[Tile]
    image_size_wh: tuple[int, int]

    @property
    def size_wh(self) -> tuple[int, int]:
        left, top, right, bottom = self.box
        return right - left, bottom - top

    @property
    def thresholds(self) -> list[float]:
        return self.prompts.tile_thresholds if len(self.all_boxes) > 1 else self.prompts.thresholds


_Batch = tuple[list[TileInput], int]  # With the number of rows to run.


class DetectorModel(ImageModel):
    takes_text: bool

    def __init__(self, folder: ModelFolder, backends: Backends) -> None:
        super().__init__(folder, backends, DetectorVerdict.threshold)
        self.description = self._parse(DetectorDescription.parse)
        self._limit, self._trained_sizes = self._parse(_read_limits)
        # Not `lru_cache`, whose cycle would keep a model that is dropped on the GPU.
        self._encoded: dict[object, PromptBatch] = {}

    @property
    def classes(self) -> list[str]:
        return [class_.name for class_ in self.description.classes]

    def infer(self, request: ImagePrompt | ImageSource) -> Detections:
        """Find what the prompt names. A bare image is asked for the trained classes."""
        (found,) = self.stream([_as_prompt(request)], for_latency=True)
        return require_read(found)

    def infer_batch(
        self,
        images: Iterable[ImagePrompt | ImageSource],
        prompts: str | Sequence[str] | None = None,
        *,
        min_confidence: float | None = None,
        max_detections: int | None = None,
    ) -> list[Detections]:
        """Ask every image all the prompts. An ImagePrompt among them brings its own instead."""
        if _is_one_image(images):
            raise InputError("infer_batch takes several images. For one, use infer.")
        limits = {"min_confidence": min_confidence, "max_detections": max_detections}
        requests = (_as_prompt(image, prompt=prompts, **limits) for image in images)
        return list(map(require_read, self.stream(requests)))

    def stream(
        self, requests: Iterable[ImagePrompt], for_latency: bool = False
    ) -> Iterator[Detections | InputError]:
        """Yield each image's detections in order, or the error of one that cannot be read."""
        for found in self.detect(map(self._request, requests), for_latency):
            if isinstance(found, Detections):
                self._warn_of(found)
                found = replace(found, bit_depth=self.reader.bit_depth)
            yield found

    def forward(self, image: Image.Image, backend: Backend) -> DetectorPrediction:
        tiles = self._cut(image, self._near_miss_prompts)
        (candidates,) = self._detect_images(tiles, backend, calls=1)
        return DetectorPrediction(
            candidates, candidates.unknown_map, embedding=candidates.embedding
        )

    def encode_prompts(
        self, prompts: tuple[str, ...] | None, min_confidence: MinConfidence, limit: int
    ) -> PromptBatch:
        """Return the prompts as the graph takes them. Equal ones are encoded once."""
        key = (prompts, min_confidence, limit)
        if encoded := self._encoded.get(key):
            return encoded
        if len(self._encoded) >= _KEPT_PROMPTS:
            self._encoded.clear()
        encoded = self._prepare(choose_classes(self.description, *key))
        return self._encoded.setdefault(key, encoded)

    def detect(
        self, requests: Iterable[Request], for_latency: bool = False
    ) -> Iterator[Detections | InputError]:
        """Yield one result for each request, in order, with no warning of its size or limit."""
        batch_size = self.description.batch_size
        workers = 1 if self.is_on_cpu else self.batch_calls
        ahead = max(workers, 2) * (1 if self.description.tiling else batch_size)
        tiles: Iterator[Any] = chain.from_iterable(prefetched(self._load, requests, ahead))
        first = list(islice(tiles, self.batch_calls * batch_size))
        if len(first) == self.batch_calls * batch_size:
            backend = self.backend(self.batch_calls)
            calls = self.batch_calls
        else:  # A short batch is not worth loading the model a second time.
            backend = self.backend(1 if for_latency else None)
            calls = backend.calls if self.is_on_cpu else 1
        groups = groupby(chain(first, tiles), lambda one: isinstance(one, TileInput))
        detect = partial(self._detect_images, backend=backend, calls=calls)
        return chain.from_iterable(detect(group) if is_read else group for is_read, group in groups)

    @abstractmethod
    def _prepare(self, prompts: PromptBatch) -> PromptBatch:
        """Add what this kind of graph needs, or raise InputError for a prompt it cannot take."""

    @abstractmethod
    def _detect_tiles(
        self, backend: Backend, images: NDArray[np.uint8], tiles: Sequence[TileInput]
    ) -> list[Detections]:
        """Return each tile's detections. They share their prompts. Further images are padding."""

    @cached_property
    def _near_miss_prompts(self) -> PromptBatch:
        floors = tuple(_NEAR_MISS * value for value in self.description.thresholds.values())
        return self.encode_prompts(None, floors, NO_LIMIT)

    def _request(self, asked: ImagePrompt) -> Request:
        usual_limit = NO_LIMIT if asked.min_confidence is None else self._limit
        limit = asked.max_detections or usual_limit
        prompts = self.encode_prompts(prompt_texts(asked.prompt), asked.min_confidence, limit)
        return partial(self.reader.open, asked.image), prompts

    def _load(self, request: Request) -> Sequence[TileInput | InputError]:
        opener, prompts = request
        try:
            return self._cut(opener(), prompts)
        except InputError as error:
            return [error]

    def _cut(self, image: Image.Image, prompts: PromptBatch) -> list[TileInput]:
        boxes = tiles_of(image.size, self.description.tiling)
        return [
            TileInput(prompts, pixels, box, boxes, image.size)
            for box, pixels in self.description.inputs(image)
        ]

    def _detect_images(
        self, tiles: Iterable[TileInput], backend: Backend, calls: int
    ) -> Iterator[Detections]:
        """Yield the detections of each image that the tiles make up, from so many calls at once."""
        run = partial(self._run_batch, backend)
        batches = self._batches(tiles, backend)
        done = prefetched(run, batches, calls) if calls > 1 else map(run, batches)
        results = chain.from_iterable(done)
        for tile, first in results:
            others = [found for _, found in islice(results, len(tile.all_boxes) - 1)]
            limit = tile.prompts.limit
            thresholds = tile.prompts.threshold_of
            in_tiles = [first, *others]
            found = join_tiles(in_tiles, tile.all_boxes, tile.image_size_wh, limit + 1, thresholds)
            yield replace(found[:limit], truncated=True) if len(found) > limit else found

    def _batches(self, tiles: Iterable[TileInput], backend: Backend) -> Iterator[_Batch]:
        """Group the tiles that share their prompts. A GPU tunes itself for each shape, so pad."""
        size = self.description.batch_size
        if backend.precision == "int8":
            size = 1  # Its scales span the batch, so an image's neighbours would change its scores.
        elif backend.provider != CPU and self.is_light:
            size *= _GPU_BATCHES
        rows = size if backend.provider == TENSORRT else 0
        for _, group in groupby(tiles, lambda tile: tile.prompts):
            while batch := list(islice(group, size)):
                rows = len(batch) if backend.provider == CPU else max(rows, len(batch))
                yield batch, rows

    def _run_batch(self, backend: Backend, batch: _Batch) -> list[tuple[TileInput, Detections]]:
        tiles, rows = batch
        images = np.stack([tiles[min(row, len(tiles) - 1)].pixels for row in range(rows)])
        return list(zip(tiles, self._detect_tiles(backend, images, tiles), strict=True))

    def _usual_size(self) -> tuple[int, int]:
        if not self._trained_sizes:
            return self.description.preprocessing.size_wh
        width, height = self._trained_sizes[0]
        return width, height

    def _warn_of(self, found: Detections) -> None:
        if found.truncated:
            self.reader.warn_once(
                "limit",
                f"An image has more than {len(found)} detections, and the least confident are left "
                "out. Raise max_detections or min_confidence.",
            )
        width, height = found.image_size_wh
        if detail := self._unlike_training(found.image_size_wh):
            self.reader.warn_once(
                "size",
                f"An image of {width} x {height} pixels is unlike the training set's{detail}, so "
                "objects may be missed. Train on such images, with `tile_size`.",
            )

    def _unlike_training(self, size_wh: tuple[int, int]) -> str | None:
        tile = self.description.tiling.size if self.description.tiling else math.inf
        size = np.minimum(size_wh, tile)
        if self._trained_sizes is None:
            limit = min(_MAX_ASPECT * size.min(), _MAX_SHRINK * self.description.preprocessing.size)
            return ", most likely" if size.max() > limit else None
        least, most = np.minimum(self._trained_sizes, tile)
        if (size * _UNLIKE < least).any() or (size > most * _UNLIKE).any():
            return " ({} x {} to {} x {})".format(*np.ravel(self._trained_sizes))
        return None


def _read_limits(fields: dict[str, Any]) -> tuple[int, list[list[int]] | None]:
    """Return the limit that it was scored with, and the least and most sizes in training."""
    limit = fields.get("max_detections", 100)
    sizes = fields.get("image_sizes")
    require_number("max_detections", limit, 1, NO_LIMIT)
    for side in np.reshape(sizes, 4).tolist() if sizes is not None else ():
        require_number("a side in image_sizes", side, 1, NO_LIMIT)
    return limit, sizes


def _as_prompt(image: ImagePrompt | ImageSource, **options: Any) -> ImagePrompt:
    return image if isinstance(image, ImagePrompt) else ImagePrompt(image, **options)


def _is_one_image(images: object) -> bool:
    if isinstance(images, np.ndarray):
        return images.ndim == 2 or images.shape[2:] in ((1,), (3,), (4,))
    return isinstance(images, str | bytes | os.PathLike | Image.Image | ImagePrompt)
