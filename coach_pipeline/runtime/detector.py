"""An exported detector, as the library offers it."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.manifest import require_number
from coach_pipeline.runtime.engine import Engine, Request
from coach_pipeline.runtime.graphs import DenseGraph, Graph, PromptedGraph
from coach_pipeline.runtime.image_model import ImageModel
from coach_pipeline.runtime.model_folder import log
from coach_pipeline.runtime.prompts import ImagePrompt, PromptBatch, prompt_texts
from coach_pipeline.runtime.session import OnnxSession, Sessions
from coach_pipeline.verdicts.frames import Floats
from coach_pipeline.verdicts.inspections import DetectionResult
from coach_pipeline.verdicts.predictions import DetectorPrediction, Prediction
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.detector_graph import NO_LIMIT
from coach_pipeline.vision.images import ImageSource

_NEAR_MISS = 0.5  # A part's score looks at candidates from this share of their threshold up.
_UNLIKE = 2  # A side this many times longer or shorter than any in training.
# For a model that records no sizes: these are past what stretching to a square can take.
_MAX_ASPECT, _MAX_SHRINK = 4, 16


class DetectorModel(ImageModel):
    _graph_type: type[Graph] = PromptedGraph

    def __init__(self, sessions: Sessions) -> None:
        super().__init__(sessions, DetectionResult.threshold)
        self.engine, folder = Engine(sessions, self._graph_type, self._reader), sessions.folder
        self._limit, self._trained_sizes = folder.manifest.parse(folder.path, _read_limits)
        self._warned: set[str] = set()

    @property
    def classes(self) -> list[str]:
        return [class_.name for class_ in self.engine.description.classes]

    def infer(self, request: ImagePrompt | ImageSource) -> Detections:
        """A bare image is asked for the trained classes, at the stored thresholds."""
        (found,) = self._stream([_as_prompt(request)], for_latency=True)
        return _raised(found)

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
        return list(map(_raised, self._stream(requests)))

    @cached_property
    def _with_near_misses(self) -> PromptBatch:
        floors = (_NEAR_MISS * t for t in self.engine.description.thresholds.values())
        return self.engine.encode_prompts(None, tuple(floors), NO_LIMIT)

    def _run_on(self, session: OnnxSession, image: Image.Image) -> tuple[Prediction, Floats | None]:
        candidates = self.engine.detect_one(session, image, self._with_near_misses)
        return DetectorPrediction(candidates), candidates._embedding

    def _usual_size(self) -> tuple[int, int]:
        if not self._trained_sizes:
            return self.engine.description.preprocessing.size_wh
        width, height = self._trained_sizes[0]
        return width, height

    def _stream(
        self, requests: Iterable[ImagePrompt], for_latency: bool = False
    ) -> Iterator[Detections | InputError]:
        for found in self.engine.detect(map(self._request, requests), for_latency):
            if isinstance(found, Detections):
                self._warn_of(found)
                found = replace(found, _bit_depth=self._reader.bit_depth)
            yield found

    def _request(self, asked: ImagePrompt) -> Request:
        limit = asked.max_detections or (NO_LIMIT if asked.min_confidence is None else self._limit)
        prompts = self.engine.encode_prompts(
            prompt_texts(asked.prompt), asked.min_confidence, limit
        )
        return lambda: self._reader.open(asked.image), prompts

    def _warn_of(self, found: Detections) -> None:
        """Once for each kind, since a line repeats itself at every part."""
        warnings = {}
        if found.truncated:
            warnings["limit"] = (
                f"An image has more than {len(found)} detections, and the least confident are left "
                "out. Raise max_detections or min_confidence."
            )
        if cause := self._unlike_training(found.image_size_wh):
            warnings["size"] = (
                "An image of {} x {} pixels is unlike the training set's{}, so objects may be "
                "missed. Train on such images, with `tile_size`."
            ).format(*found.image_size_wh, cause)
        for kind in warnings.keys() - self._warned:
            self._warned.add(kind)
            log.warning(warnings[kind])

    def _unlike_training(self, size_wh: tuple[int, int]) -> str | None:
        description = self.engine.description
        tile = description.tiling.size if description.tiling else math.inf
        size = np.minimum(size_wh, tile)
        if self._trained_sizes is None:
            limit = min(_MAX_ASPECT * size.min(), _MAX_SHRINK * description.preprocessing.size)
            return ", most likely" if size.max() > limit else None
        least, most = np.minimum(self._trained_sizes, tile)
        if (size * _UNLIKE < least).any() or (size > most * _UNLIKE).any():
            return " ({} x {} to {} x {})".format(*np.ravel(self._trained_sizes))
        return None


class DenseDetectorModel(DetectorModel):
    """It finds only the classes that it was trained on. A prompt picks some of them, by name."""

    _graph_type = DenseGraph


def _read_limits(fields: dict[str, Any]) -> tuple[int, list[list[int]] | None]:
    """The limit that it was scored with, and the least and most sizes that it was trained on."""
    limit, sizes = fields.get("max_detections", 100), fields.get("image_sizes")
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


def _raised(found: Detections | InputError) -> Detections:
    if isinstance(found, InputError):
        raise found
    return found
