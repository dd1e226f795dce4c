"""Batches images, or their tiles, through a detector's graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import InputError, ModelError
from coach_pipeline.contract.manifest import DetectorDescription, Manifest
from coach_pipeline.contract.prompts import read_tokenizer
from coach_pipeline.runtime.devices import usable_cores
from coach_pipeline.runtime.precision import Graphs, precision_of
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.runtime.prompts import PromptBatch, ask
from coach_pipeline.runtime.providers import CPU, TENSORRT
from coach_pipeline.runtime.request import ImagePrompt, prompt_texts
from coach_pipeline.runtime.session import LazySession, OnnxSession, inference_device
from coach_pipeline.vision import detector_graph
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.images import open_image
from coach_pipeline.vision.tiling import Tile, join_tiles, tiles_of

_MAX_CALLS = 4
_GPU_BATCHES = 4  # A GPU's batch, as a multiple of the CPU's. Masks take too much memory for more.

# How to open an image, and what to ask of it.
Request = tuple[Callable[[], Image.Image], PromptBatch]


@dataclass(frozen=True)
class _Piece:
    """One tile of one image."""

    question: PromptBatch
    pixels: NDArray[np.uint8]
    tile: Tile
    tiles: Sequence[Tile]
    size_wh: tuple[int, int]


_Answer = tuple[_Piece, Detections] | InputError


class Engine:
    def __init__(
        self,
        folder: Path,
        manifest: Manifest,
        device: str,
        precision: str = "auto",
        *,
        for_batches: bool = True,
    ) -> None:
        """`for_batches` says which of two sessions to open until the work shows which it needs."""
        is_cpu = inference_device(device).kind == "cpu"
        try:
            self.description = DetectorDescription.model_validate(manifest.model_dump())
        except ValidationError as error:
            raise ModelError(
                f"{folder / files.MANIFEST} is not a detector's. Restore it or export again."
            ) from error
        graphs = Graphs(folder, manifest, self.description.precisions, precision)
        tokenizer = read_tokenizer(folder / files.TOKENIZER)
        self._folder = folder
        # Calls side by side waste less than threads that wait for each other at every operator.
        is_light = is_cpu and not self.description.masks
        self._max_calls = min(usable_cores(), _MAX_CALLS) if is_light else 1
        opener = partial(OnnxSession, graphs.for_provider, device, manifest.hashes)
        self._sessions = {n: LazySession(partial(opener, n)) for n in (1, self._max_calls)}
        self._calls = self._max_calls if for_batches else 1
        # Not a method: that would make a cycle, and keep sessions in memory after their last use.
        self.ask = lru_cache(maxsize=64)(partial(ask, self.description, tokenizer))

    @property
    def session(self) -> OnnxSession:
        return self._sessions[self._calls].get()

    @property
    def precision(self) -> str:
        return precision_of(self.session.path)

    @property
    def batch_size(self) -> int:
        if self.precision == "int8":
            return 1  # Its scales span the batch, so an image's neighbours would change its scores.
        is_roomy = self.session.provider != CPU and not self.description.masks
        return self.description.batch_size * (_GPU_BATCHES if is_roomy else 1)

    def pose(self, request: ImagePrompt) -> Request:
        texts = prompt_texts(request.prompt)
        question = self.ask(texts, request.min_confidence, request.max_detections)
        return lambda: open_image(request.image), question

    def detect(self, requests: Iterable[Request]) -> Iterator[Detections | InputError]:
        """One result for each request, in order. An image that cannot be read yields its error."""
        ahead = 2 if self.description.tiling else 2 * self.description.batch_size
        pieces = chain.from_iterable(prefetched(self._load, requests, ahead))
        found: list[Detections] = []
        for result in self._answers(pieces):
            if isinstance(result, InputError):
                yield result
                continue
            piece, in_tile = result
            found.append(in_tile)
            if len(found) == len(piece.tiles):
                yield _joined(found, piece)
                found = []

    def _load(self, request: Request) -> Sequence[_Piece | InputError]:
        try:
            image = request[0]()
        except InputError as error:
            return [error]
        tiles = tiles_of(image.size, self.description.tiling)
        parts = map(image.crop, tiles) if len(tiles) > 1 else [image]
        return [
            _Piece(request[1], self.description.preprocessing.apply(part), tile, tiles, image.size)
            for part, tile in zip(parts, tiles, strict=True)
        ]

    def _answers(self, pieces: Iterator[_Piece | InputError]) -> Iterator[_Answer]:
        first = list(islice(pieces, enough := self._max_calls * self.description.batch_size))
        calls = self._calls = self._max_calls if len(first) == enough else 1
        run = partial(self._run, self._sessions[calls].get())
        batches = self._batches(chain(first, pieces))
        answers = prefetched(run, batches, calls) if calls > 1 else map(run, batches)
        return chain.from_iterable(answers)

    def _batches(
        self, pieces: Iterable[_Piece | InputError]
    ) -> Iterator[tuple[list[_Piece], int] | InputError]:
        """With the rows to run. A GPU tunes itself for each shape, so a short one is padded."""
        size, provider = self.batch_size, self.session.provider
        rows = size if provider == TENSORRT else 0
        for question, group in groupby(pieces, lambda item: getattr(item, "question", None)):
            while batch := list(islice(group, size)):
                yield from (item for item in batch if isinstance(item, InputError))
                if question:
                    rows = len(batch) if provider == CPU else max(rows, len(batch))
                    yield [item for item in batch if isinstance(item, _Piece)], rows

    def _run(
        self, session: OnnxSession, work: tuple[list[_Piece], int] | InputError
    ) -> list[_Answer]:
        if isinstance(work, InputError):
            return [work]
        (batch, rows), answers = work, list[_Answer]()
        question = batch[0].question
        images = np.stack([batch[min(row, len(batch) - 1)].pixels for row in range(rows)])
        outputs = _call(session, question, images)
        if not np.isfinite(outputs["scores"]).all():
            raise NanOutput(
                f"{self._folder} gives NaN in {self.precision} on {session.provider}. "
                "Try precision fp32, or device cpu."
            )
        for row, piece in enumerate(batch):
            left, top, right, bottom = piece.tile
            one = {name: values[row] for name, values in outputs.items()}
            floors = question.floors if len(piece.tiles) > 1 else question.thresholds
            size = (right - left, bottom - top)
            answers.append(
                (piece, detector_graph.read_outputs(one, question.classes, size, floors))
            )
        return answers


class NanOutput(ModelError):
    pass


def _call(session: OnnxSession, question: PromptBatch, images: NDArray[np.uint8]) -> dict[str, Any]:
    """The first call encodes the prompts, and any others wait for that."""
    inputs, kept = {"images": images, **question.inputs}, [detector_graph.PROMPT_FEATURES]
    with question.encoding:
        if question.prompt_features is None:
            nothing = np.empty(
                (0, *session.input_shape(detector_graph.PROMPT_CACHE)[1:]), np.float32
            )
            outputs = session.run({**inputs, detector_graph.PROMPT_CACHE: nothing}, on_device=kept)
            question.prompt_features = outputs.pop(detector_graph.PROMPT_FEATURES)
            return outputs
    outputs = session.run(
        {**inputs, detector_graph.PROMPT_CACHE: question.prompt_features}, on_device=kept
    )
    del outputs[detector_graph.PROMPT_FEATURES]
    return outputs


def _joined(found: Sequence[Detections], piece: _Piece) -> Detections:
    question = piece.question
    thresholds = {c.name: t for c, t in zip(question.classes, question.thresholds, strict=True)}
    return join_tiles(found, piece.tiles, piece.size_wh, question.limit, thresholds)
