"""What a detector is asked, and the same as its graph's inputs."""

import threading
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import count
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coach_runtime.errors import InputError
from coach_runtime.images.decoding import ImageSource
from coach_runtime.images.tiling import MIN_FRACTION
from coach_runtime.models.detector_graph import (
    DEFAULT_THRESHOLD,
    NO_LIMIT,
    DetectorDescription,
    ModelClass,
)

MinConfidence = float | tuple[float, ...] | None  # One for all, one for each, or the stored ones.


@dataclass(frozen=True, eq=False)
class ImagePrompt:
    """An image (a path, a file's bytes, a Pillow image or an RGB array) and what to find in it.

    `prompt` is one text or several, and defaults to the trained classes. `min_confidence`
    defaults to the thresholds stored with the model. At those, `max_detections` defaults to no
    limit; with another confidence, to the limit that the model was scored with.
    """

    image: ImageSource
    prompt: str | Sequence[str] | None = None
    _: KW_ONLY
    min_confidence: float | None = None
    max_detections: int | None = None

    def __post_init__(self) -> None:
        confidence = self.min_confidence
        limit = self.max_detections
        if confidence is not None and not (_is_a(Real, confidence) and 0 <= confidence <= 1):
            raise InputError(f"min_confidence is {confidence!r}. Give a number from 0 to 1.")
        if limit is not None and not (_is_a(Integral, limit) and limit >= 1):
            raise InputError(f"max_detections is {limit!r}. Give a whole number from 1 up.")
        texts = prompt_texts(self.prompt) if isinstance(self.prompt, Collection) else None
        is_text = texts and all(isinstance(text, str) and text.strip() for text in texts)
        if self.prompt is not None and not is_text:
            raise InputError(f"The prompt {self.prompt!r} is empty or not text. Name what to find.")


@dataclass(eq=False)
class PromptChunk:
    """The prompts that one call of the graph takes."""

    rows: slice
    inputs: dict[str, NDArray[Any]]
    features: Any = None  # Known after one call, and kept on the session's device.
    encoding: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class PromptBatch:
    """Prompts and limits, ready for the graph. Images that share one are batched together."""

    classes: list[ModelClass]
    thresholds: list[float]
    limit: int
    # A tile's detections need less confidence, as they may be parts of stronger ones.
    tile_thresholds: list[float]
    tile_limit: int
    chunks: list[PromptChunk]

    @property
    def threshold_of(self) -> dict[str, float]:
        return {one.name: value for one, value in zip(self.classes, self.thresholds, strict=True)}


def choose_classes(
    description: DetectorDescription,
    prompts: tuple[str, ...] | None,
    min_confidence: MinConfidence,
    limit: int,
) -> PromptBatch:
    classes = description.classes if prompts is None else _classes_for(description.classes, prompts)
    if min_confidence is None:
        thresholds = [description.thresholds.get(c.name, DEFAULT_THRESHOLD) for c in classes]
    else:
        thresholds = np.broadcast_to(min_confidence, len(classes)).tolist()
    floors = [MIN_FRACTION * t for t in thresholds] if description.tiling else thresholds
    # One over the limit shows that it was reached. The graph knows only one threshold, so where
    # they differ, its limit would let one class's weak candidates push out another's defects.
    tile_limit = min(limit + 1, NO_LIMIT) if len(set(thresholds)) == 1 else NO_LIMIT
    return PromptBatch(classes, thresholds, limit, floors, tile_limit, [])


def prompt_texts(prompt: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if prompt is None:
        return None
    return (prompt,) if isinstance(prompt, str) else tuple(prompt)


def _classes_for(trained: list[ModelClass], prompts: Sequence[str]) -> list[ModelClass]:
    """Return the class that each prompt names. Other text gets an id that no class has."""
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


def _is_a(kind: type, number: object) -> bool:
    return isinstance(number, kind) and not isinstance(number, bool)
