"""The detector of `compact`, which finds only the classes that it was trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coach_runtime import files
from coach_runtime.errors import DamagedFile, InputError, require_number
from coach_runtime.images.detections import Detections
from coach_runtime.models import dense_graph
from coach_runtime.models.backend import Backend, Backends, require_finite
from coach_runtime.models.detector import DetectorModel, TileInput
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.prompts import PromptBatch

_LIGHT_PIXELS = 512 * 512


class DenseDetector(DetectorModel):
    """A prompt picks some of its classes, by name."""

    takes_text = False

    def __init__(self, folder: ModelFolder, backends: Backends) -> None:
        super().__init__(folder, backends)
        self.is_light = bool(np.prod(self.description.preprocessing.size_wh) <= _LIGHT_PIXELS)
        self._mask_logit = self._parse(_read_mask_logit)

    def _prepare(self, prompts: PromptBatch) -> PromptBatch:
        unknown = [one.name for one in prompts.classes if one not in self.description.classes]
        if unknown:
            raise InputError(
                f"This model takes no free text, such as {unknown[0]!r:.80}. It finds only its "
                f"classes: {', '.join(self.classes)}."
            )
        return replace(prompts, tile_limit=prompts.limit + 1)

    def _detect_tiles(
        self, backend: Backend, images: NDArray[np.uint8], tiles: Sequence[TileInput]
    ) -> list[Detections]:
        prompts = tiles[0].prompts
        trained = self.description.classes
        outputs = backend.run({"images": images})
        require_finite(backend, *outputs.values())
        if outputs["scores"].shape[-1] != len(trained):
            path = self.folder.path / files.MANIFEST
            raise DamagedFile(path, f"its classes are not those of {backend.path.name}")
        if prompts.classes != trained:
            outputs["scores"] = outputs["scores"][..., [trained.index(c) for c in prompts.classes]]
        return [
            dense_graph.decode(
                {name: values[row] for name, values in outputs.items()},
                prompts.classes,
                tile.thresholds,
                prompts.tile_limit,
                tile.size_wh,
                bool(self.folder.manifest.fields.get("boxes_from_masks")),
                self._mask_logit,
            )
            for row, tile in enumerate(tiles)
        ]


def _read_mask_logit(fields: dict[str, Any]) -> float:
    logit: float = fields.get("mask_logit", dense_graph.FIRST_MASK_LOGIT)
    require_number("mask_logit", logit, -10.0, 10.0)
    return logit
