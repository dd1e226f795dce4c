"""What every detector adds to the manifest, and the graph of a text-prompted one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.errors import require_number
from coach_runtime.images.decoding import Preprocessing
from coach_runtime.images.detections import Detections, Id
from coach_runtime.images.masks import encode_mask, resize_bilinear
from coach_runtime.images.tiling import Tile, Tiling, tiles_of

OUTPUTS = ("scores", "prompt_indices", "boxes", "masks")
# Feed one call's PROMPT_FEATURES to the next call's PROMPT_CACHE to skip the text encoder.
PROMPT_CACHE = "prompt_cache"
PROMPT_FEATURES = "prompt_features"

DEFAULT_THRESHOLD = 0.3
NO_LIMIT = 2**31
_PROMPTS_WITH_MASKS = 5  # In one call. At SAM 3's size, each takes about 0.6 GB.

Outputs = Mapping[str, NDArray[Any]]  # One image's rows of OUTPUTS.


@dataclass(frozen=True)
class ModelClass:
    id: Id
    name: str
    prompt: str


@dataclass(frozen=True)
class DetectorDescription:
    classes: list[ModelClass]
    preprocessing: Preprocessing
    thresholds: dict[str, float]
    masks: bool
    batch_size: int  # Images per call on the CPU that keep memory modest.
    tiling: Tiling | None = None

    def inputs(self, image: Image.Image) -> Iterator[tuple[Tile, NDArray[np.uint8]]]:
        """Yield each tile, with the pixels that the graph takes."""
        tiles = tiles_of(image.size, self.tiling)
        for tile in tiles:
            yield tile, self.preprocessing.apply(image.crop(tile) if len(tiles) > 1 else image)

    def as_fields(self) -> dict[str, Any]:
        return asdict(self) | {"preprocessing": self.preprocessing.as_dict(), "precisions": {}}

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        classes = [ModelClass(c["id"], c["name"], c["prompt"]) for c in fields["classes"]]
        if not classes or not all(map(_is_sound, classes)):
            raise ValueError("classes must each have an id, a name and a prompt")
        thresholds = {c.name: fields["thresholds"][c.name] for c in classes}
        for name, threshold in thresholds.items():
            require_number(f"the threshold of {name}", threshold, 0.0, 1.0)
        require_number("batch_size", fields["batch_size"], 1, 1024)
        tiling = Tiling(**fields["tiling"]) if fields.get("tiling") else None
        preprocessing = Preprocessing(**fields["preprocessing"])
        return cls(
            classes, preprocessing, thresholds, fields["masks"], fields["batch_size"], tiling
        )


def prompt_chunks(count: int, has_masks: bool) -> list[slice]:
    """Split the prompts among calls. With masks, memory grows with every prompt."""
    size = _PROMPTS_WITH_MASKS if has_masks else count
    return [slice(start, start + size) for start in range(0, count, size)]


def keep_best(
    kept: Outputs | None, new: Outputs, chunk: slice, thresholds: Sequence[float], limit: int
) -> Outputs:
    """Add one call's rows to those of earlier calls. Thresholds come first, then the limit."""
    new = {**new, "prompt_indices": new["prompt_indices"] + chunk.start}
    rows = {name: np.concatenate([kept[name], new[name]]) for name in new} if kept else new
    passes = rows["scores"] >= np.array(thresholds, np.float32)[rows["prompt_indices"]]
    order = np.argsort(-rows["scores"], kind="stable")
    best = order[passes[order]][:limit]
    return {name: values[best] for name, values in rows.items()}


def as_detections(
    outputs: Outputs, classes: Sequence[ModelClass], image_size_wh: tuple[int, int]
) -> Detections:
    width, height = image_size_wh
    found = [classes[index] for index in outputs["prompt_indices"]]
    rles = None
    if "masks" in outputs:
        rles = tuple(encode_mask(resize_bilinear(m, height, width) > 0.5) for m in outputs["masks"])
    return Detections(
        boxes=outputs["boxes"].clip(0, 1) * np.array([width, height] * 2, np.float32),
        scores=outputs["scores"],
        labels=np.array([c.name for c in found], dtype=np.str_),
        category_ids=tuple(c.id for c in found),
        image_size_wh=image_size_wh,
        mask_rles=rles,
    )


def _is_sound(class_: ModelClass) -> bool:
    texts = (class_.name, class_.prompt)
    return isinstance(class_.id, Id) and all(isinstance(t, str) and t.strip() for t in texts)
