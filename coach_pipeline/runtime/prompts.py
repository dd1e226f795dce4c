"""Turns prompts and limits into a graph's inputs."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from coach_pipeline.contract.manifest import DetectorDescription, ModelClass
from coach_pipeline.contract.prompts import tokenize
from coach_pipeline.vision import detector_graph
from coach_pipeline.vision.tiling import MIN_FRACTION


@dataclass(eq=False)
class PromptBatch:
    """Prompts and limits, ready for the graph. Images that share one are batched together."""

    classes: list[ModelClass]
    thresholds: list[float]
    floors: list[float]  # What a tile's detections need: less, as they may be parts of surer ones.
    limit: int
    inputs: dict[str, NDArray[Any]]
    prompt_features: Any = None  # Known after one call, and kept on the session's device.
    encoding: threading.Lock = field(default_factory=threading.Lock)


def ask(
    description: DetectorDescription,
    tokenizer: Tokenizer,
    prompts: tuple[str, ...] | None,
    min_confidence: float | None,
    limit: int,
) -> PromptBatch:
    classes = description.classes if prompts is None else _classes_for(description.classes, prompts)
    if min_confidence is None:
        stored = description.thresholds
        thresholds = [stored.get(c.name, detector_graph.DEFAULT_THRESHOLD) for c in classes]
    else:
        thresholds = [min_confidence] * len(classes)
    floors = [MIN_FRACTION * t for t in thresholds] if description.tiling else thresholds
    ids, mask = tokenize(tokenizer, [c.prompt for c in classes])
    inputs: dict[str, NDArray[Any]] = {
        "input_ids": ids,
        "attention_mask": mask,
        "min_confidence": np.array(min(floors), dtype=np.float32),
        "max_detections": np.array(min(limit, 2**31), dtype=np.int64),
    }
    return PromptBatch(classes, thresholds, floors, limit, inputs)


def _classes_for(trained: list[ModelClass], prompts: Sequence[str]) -> list[ModelClass]:
    """A class's name or prompt means that class. Other text gets an id that no class has."""
    known = {c.prompt.casefold(): c for c in trained} | {c.name.casefold(): c for c in trained}
    known |= {c.name: c for c in trained}
    new_ids = count(1 + max((int(c.id) for c in trained if str(c.id).isdecimal()), default=0))
    chosen = [
        known.get(text)
        or known.get(text.casefold())
        or ModelClass(id=next(new_ids), name=text, prompt=text)
        for text in dict.fromkeys(prompts)
    ]
    return list({c.id: c for c in chosen}.values())
