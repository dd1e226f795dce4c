"""Batches images, or their tiles, through a detector's graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, groupby, islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_pipeline.contract.errors import InputError
from coach_pipeline.runtime.devices import usable_cores
from coach_pipeline.runtime.graphs import Graph, Part
from coach_pipeline.runtime.image_reader import ImageReader
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.runtime.prompts import PromptBatch
from coach_pipeline.runtime.providers import CPU, TENSORRT
from coach_pipeline.runtime.session import OnnxSession, Sessions
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.detector_graph import DetectorDescription
from coach_pipeline.vision.tiling import Tile, join_tiles, tiles_of

_MAX_CALLS = 4
_GPU_BATCHES = 4  # A GPU's batch, as a multiple of the CPU's.

# How to open an image, and what to ask of it.
Request = tuple[Callable[[], Image.Image], PromptBatch]


@dataclass(frozen=True)
class _Piece:
    """One tile of one image."""

    prompts: PromptBatch
    pixels: NDArray[np.uint8]
    tile: Tile
    tiles: Sequence[Tile]
    size_wh: tuple[int, int]


_Result = tuple[_Piece, Detections] | InputError
_Batch = tuple[list[_Piece], int] | InputError  # With the number of rows to run.


class Engine:
    def __init__(self, sessions: Sessions, kind: type[Graph], reader: ImageReader) -> None:
        self.reader = reader
        folder, self._sessions = sessions.folder, sessions
        self.description = folder.manifest.parse(folder.path, DetectorDescription.parse)
        self.graph = kind(folder, self.description)
        # Calls side by side waste less than threads that wait for each other at every operator.
        is_light = sessions.is_cpu and self.graph.is_light
        sessions.batch_calls = min(usable_cores(), _MAX_CALLS) if is_light else 1
        self.encode_prompts = lru_cache(64)(self.graph.encode_prompts)

    def detect(
        self, requests: Iterable[Request], for_latency: bool = False
    ) -> Iterator[Detections | InputError]:
        """One result for each request, in order. An image that cannot be read yields its error."""
        ahead = 2 if self.description.tiling else 2 * self.description.batch_size
        pieces = chain.from_iterable(prefetched(self._load, requests, ahead))
        found: list[Detections] = []
        for result in self._results(pieces, for_latency):
            if isinstance(result, InputError):
                yield result
                continue
            piece, in_tile = result
            found.append(in_tile)
            if len(found) == len(piece.tiles):
                yield _joined(found, piece)
                found = []

    def detect_one(
        self, session: OnnxSession, image: Image.Image, prompts: PromptBatch
    ) -> Detections:
        """In the caller's own thread."""
        pieces = self._pieces(image, prompts)
        results = (
            r for one in self._batches(pieces, session) for r in _run(self.graph, session, one)
        )
        return _joined([r[1] for r in results if isinstance(r, tuple)], pieces[0])

    def _load(self, request: Request) -> Sequence[_Piece | InputError]:
        try:
            return self._pieces(request[0](), request[1])
        except InputError as error:
            return [error]

    def _pieces(self, image: Image.Image, prompts: PromptBatch) -> list[_Piece]:
        tiles = tiles_of(image.size, self.description.tiling)
        return [
            _Piece(prompts, pixels, tile, tiles, image.size)
            for tile, pixels in self.description.inputs(image)
        ]

    def _results(
        self, pieces: Iterator[_Piece | InputError], for_latency: bool
    ) -> Iterator[_Result]:
        calls = self._sessions.batch_calls
        first = list(islice(pieces, enough := calls * self.description.batch_size))
        # A short batch is not worth loading the model a second time.
        session = self._sessions.get(calls if len(first) == enough else 1 if for_latency else None)
        run, batches = (
            partial(_run, self.graph, session),
            self._batches(chain(first, pieces), session),
        )
        results = (
            prefetched(run, batches, session.calls) if session.calls > 1 else map(run, batches)
        )
        return chain.from_iterable(results)

    def _batches(
        self, pieces: Iterable[_Piece | InputError], session: OnnxSession
    ) -> Iterator[_Batch]:
        """A GPU tunes itself for each shape, so a short batch is padded."""
        provider = session.provider
        is_roomy = provider != CPU and self.graph.is_light
        size = self.description.batch_size * (_GPU_BATCHES if is_roomy else 1)
        if session.precision == "int8":
            size = 1  # Its scales span the batch, so an image's neighbours would change its scores.
        rows = size if provider == TENSORRT else 0
        for prompts, group in groupby(pieces, lambda item: getattr(item, "prompts", None)):
            while batch := list(islice(group, size)):
                yield from (item for item in batch if isinstance(item, InputError))
                if prompts:
                    rows = len(batch) if provider == CPU else max(rows, len(batch))
                    yield [item for item in batch if isinstance(item, _Piece)], rows


def _run(graph: Graph, session: OnnxSession, work: _Batch) -> list[_Result]:
    if isinstance(work, InputError):
        return [work]
    batch, rows = work
    images = np.stack([batch[min(row, len(batch) - 1)].pixels for row in range(rows)])
    prompts = batch[0].prompts
    parts = [
        Part(
            (piece.tile[2] - piece.tile[0], piece.tile[3] - piece.tile[1]),
            prompts.tile_thresholds if len(piece.tiles) > 1 else prompts.thresholds,
        )
        for piece in batch
    ]
    return list(zip(batch, graph.detect(session, images, prompts, parts), strict=True))


def _joined(in_tiles: Sequence[Detections], piece: _Piece) -> Detections:
    prompts, limit = piece.prompts, piece.prompts.limit
    thresholds = {c.name: t for c, t in zip(prompts.classes, prompts.thresholds, strict=True)}
    found = join_tiles(in_tiles, piece.tiles, piece.size_wh, limit + 1, thresholds)
    return replace(found[:limit], truncated=True) if len(found) > limit else found
