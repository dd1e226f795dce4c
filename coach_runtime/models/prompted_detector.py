"""The detector of `owlvit` and `sam3`, which finds what a text prompt names."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coach_runtime import files
from coach_runtime.errors import ModelError
from coach_runtime.images.detections import Detections
from coach_runtime.models.backend import Backend, Backends, require_finite
from coach_runtime.models.detector import DetectorModel, TileInput
from coach_runtime.models.detector_graph import (
    PROMPT_CACHE,
    PROMPT_FEATURES,
    Outputs,
    as_detections,
    keep_best,
    prompt_chunks,
)
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.prompts import PromptBatch, PromptChunk
from coach_runtime.models.tokenizer import read_tokenizer, tokenize


class PromptedDetector(DetectorModel):
    takes_text = True

    def __init__(self, folder: ModelFolder, backends: Backends) -> None:
        super().__init__(folder, backends)
        if files.TOKENIZER not in folder.manifest.hashes:
            raise ModelError(f"{folder.path / files.MANIFEST} lists no tokenizer. Export it again.")
        self._tokenizer = read_tokenizer(folder.path / files.TOKENIZER)
        self.is_light = not self.description.masks

    def _prepare(self, prompts: PromptBatch) -> PromptBatch:
        ids, mask = tokenize(self._tokenizer, [one.prompt for one in prompts.classes])
        chunks = []
        for rows in prompt_chunks(len(prompts.classes), self.description.masks):
            inputs: dict[str, NDArray[Any]] = {
                "input_ids": ids[rows],
                "attention_mask": mask[rows],
                "min_confidence": np.array(min(prompts.tile_thresholds[rows]), np.float32),
                "max_detections": np.array(prompts.tile_limit, np.int64),
            }
            chunks.append(PromptChunk(rows, inputs))
        return replace(prompts, chunks=chunks)

    def _detect_tiles(
        self, backend: Backend, images: NDArray[np.uint8], tiles: Sequence[TileInput]
    ) -> list[Detections]:
        prompts = tiles[0].prompts
        kept: dict[int, Outputs] = {}
        for chunk in prompts.chunks:
            outputs = _call(backend, chunk, images)
            require_finite(backend, outputs["scores"], outputs["boxes"])
            for row, tile in enumerate(tiles):
                own = {name: values[row] for name, values in outputs.items()}
                kept[row] = keep_best(
                    kept.get(row), own, chunk.rows, tile.thresholds, prompts.tile_limit
                )
        return [
            as_detections(kept[row], prompts.classes, tile.size_wh)
            for row, tile in enumerate(tiles)
        ]


def _call(backend: Backend, chunk: PromptChunk, images: NDArray[np.uint8]) -> dict[str, Any]:
    """Run the graph. A chunk's first call runs the text encoder, and any others wait for that."""
    inputs = {"images": images, **chunk.inputs}
    with chunk.encoding:
        if chunk.features is None:
            nothing = np.empty((0, *backend.input_shape(PROMPT_CACHE)[1:]), np.float32)
            outputs = backend.run({**inputs, PROMPT_CACHE: nothing}, on_device=[PROMPT_FEATURES])
            chunk.features = outputs.pop(PROMPT_FEATURES)
            return outputs
    outputs = backend.run({**inputs, PROMPT_CACHE: chunk.features}, on_device=[PROMPT_FEATURES])
    del outputs[PROMPT_FEATURES]
    return outputs
