"""The two kinds of detector graph: text-prompted, and dense with fixed classes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import DamagedFile, InputError, ModelError
from coach_pipeline.contract.prompts import read_tokenizer
from coach_pipeline.runtime.model_folder import ModelFolder
from coach_pipeline.runtime.prompts import (
    MinConfidence,
    PromptBatch,
    PromptChunk,
    choose_classes,
    tokenized,
)
from coach_pipeline.runtime.session import OnnxSession
from coach_pipeline.vision import dense_graph, detector_graph
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.detector_graph import PROMPT_CACHE, PROMPT_FEATURES, DetectorDescription

_LIGHT_PIXELS = 512 * 512


class Part(NamedTuple):
    """An image, or a tile of one."""

    size_wh: tuple[int, int]
    thresholds: Sequence[float]


class Graph(ABC):
    is_light: bool  # Several calls, or larger batches, fit in memory.
    takes_text: bool

    def __init__(self, folder: ModelFolder, description: DetectorDescription) -> None:
        self._folder, self._description = folder, description

    @abstractmethod
    def encode_prompts(
        self, prompts: tuple[str, ...] | None, min_confidence: MinConfidence, limit: int
    ) -> PromptBatch: ...

    @abstractmethod
    def detect(
        self,
        session: OnnxSession,
        images: NDArray[np.uint8],
        prompts: PromptBatch,
        parts: Sequence[Part],
    ) -> list[Detections]:
        """One for each part. Any further images are padding."""


class PromptedGraph(Graph):
    takes_text = True

    def __init__(self, folder: ModelFolder, description: DetectorDescription) -> None:
        super().__init__(folder, description)
        if files.TOKENIZER not in folder.manifest.hashes:
            raise ModelError(f"{folder.path / files.MANIFEST} lists no tokenizer. Export it again.")
        self._tokenizer = read_tokenizer(folder.path / files.TOKENIZER)
        self.is_light = not description.masks

    def encode_prompts(
        self, prompts: tuple[str, ...] | None, min_confidence: MinConfidence, limit: int
    ) -> PromptBatch:
        batch = choose_classes(self._description, prompts, min_confidence, limit)
        return tokenized(batch, self._tokenizer, self._description.masks)

    def detect(
        self,
        session: OnnxSession,
        images: NDArray[np.uint8],
        prompts: PromptBatch,
        parts: Sequence[Part],
    ) -> list[Detections]:
        kept = dict[int, detector_graph.Outputs]()
        for chunk in prompts.chunks:
            outputs = _call(session, chunk, images)
            session.require_finite(outputs["scores"], outputs["boxes"])
            for row, part in enumerate(parts):
                kept[row] = detector_graph.keep_best(
                    kept.get(row),
                    _row(outputs, row),
                    chunk.rows,
                    part.thresholds,
                    prompts.tile_limit,
                )
        return [
            detector_graph.as_detections(kept[row], prompts.classes, part.size_wh)
            for row, part in enumerate(parts)
        ]


class DenseGraph(Graph):
    takes_text = False

    def __init__(self, folder: ModelFolder, description: DetectorDescription) -> None:
        super().__init__(folder, description)
        self.is_light = bool(np.prod(description.preprocessing.size_wh) <= _LIGHT_PIXELS)
        self._boxes_from_masks = bool(folder.manifest.fields.get("boxes_from_masks"))

    def encode_prompts(
        self, prompts: tuple[str, ...] | None, min_confidence: MinConfidence, limit: int
    ) -> PromptBatch:
        batch = choose_classes(self._description, prompts, min_confidence, limit)
        trained = self._description.classes
        if unknown := [class_.name for class_ in batch.classes if class_ not in trained]:
            raise InputError(
                f"This model takes no free text, such as {unknown[0]!r:.80}. It finds only its "
                f"classes: {', '.join(class_.name for class_ in trained)}."
            )
        return replace(batch, tile_limit=limit + 1)

    def detect(
        self,
        session: OnnxSession,
        images: NDArray[np.uint8],
        prompts: PromptBatch,
        parts: Sequence[Part],
    ) -> list[Detections]:
        outputs, trained = session.run({"images": images}), self._description.classes
        session.require_finite(*outputs.values())
        if outputs["scores"].shape[-1] != len(trained):
            path = self._folder.path / files.MANIFEST
            raise DamagedFile(path, f"its classes are not those of {session.path.name}")
        if prompts.classes != trained:
            outputs["scores"] = outputs["scores"][..., [trained.index(c) for c in prompts.classes]]
        return [
            dense_graph.decode(
                _row(outputs, row),
                prompts.classes,
                part.thresholds,
                prompts.tile_limit,
                part.size_wh,
                self._boxes_from_masks,
            )
            for row, part in enumerate(parts)
        ]


def _row(outputs: Mapping[str, Any], row: int) -> detector_graph.Outputs:
    return {name: values[row] for name, values in outputs.items()}


def _call(session: OnnxSession, chunk: PromptChunk, images: NDArray[np.uint8]) -> dict[str, Any]:
    """The first call runs the text encoder, and any others wait for that."""
    inputs, kept = {"images": images, **chunk.inputs}, [PROMPT_FEATURES]
    with chunk.encoding:
        if chunk.features is None:
            nothing = np.empty((0, *session.input_shape(PROMPT_CACHE)[1:]), np.float32)
            outputs = session.run({**inputs, PROMPT_CACHE: nothing}, on_device=kept)
            chunk.features = outputs.pop(PROMPT_FEATURES)
            return outputs
    outputs = session.run({**inputs, PROMPT_CACHE: chunk.features}, on_device=kept)
    del outputs[PROMPT_FEATURES]
    return outputs
