"""The inputs and outputs of every detector's ONNX graph. docs/models.md gives their shapes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.manifest import ModelClass
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.masks import encode_mask, resize_bilinear

OUTPUTS = ("scores", "prompt_indices", "boxes", "masks")
# Feed one call's PROMPT_FEATURES to the next call's PROMPT_CACHE to skip the text encoder.
PROMPT_CACHE = "prompt_cache"
PROMPT_FEATURES = "prompt_features"

DEFAULT_THRESHOLD = 0.3
COCO_MAX_DETECTIONS = 100


def read_outputs(
    outputs: Mapping[str, NDArray[Any]],
    classes: Sequence[ModelClass],
    image_size_wh: tuple[int, int],
    thresholds: Sequence[float] | None = None,
) -> Detections:
    """One image's rows of the outputs, as detections that reach their class's threshold."""
    width, height = image_size_wh
    scores, indices = outputs["scores"], outputs["prompt_indices"]
    floors = np.array(thresholds or [0] * len(classes), dtype=np.float32)
    rows = np.flatnonzero(scores >= floors[indices])
    found = [classes[index] for index in indices[rows]]
    rles = None
    if "masks" in outputs:
        resized = (resize_bilinear(outputs["masks"][row], height, width) for row in rows)
        rles = tuple(encode_mask(mask > 0.5) for mask in resized)
    return Detections(
        boxes=outputs["boxes"][rows].clip(0, 1) * np.array([width, height] * 2, np.float32),
        scores=scores[rows],
        labels=np.array([c.name for c in found], dtype=np.str_),
        category_ids=tuple(c.id for c in found),
        image_size_wh=image_size_wh,
        mask_rles=rles,
    )
