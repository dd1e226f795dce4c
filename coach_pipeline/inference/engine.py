"""Batches images through a detector's graph."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import ValidationError
from tokenizers import Tokenizer

from coach_pipeline.contract import graph
from coach_pipeline.contract import job as files
from coach_pipeline.contract.detections import Detections
from coach_pipeline.contract.errors import InputError, ModelError
from coach_pipeline.contract.images import open_image
from coach_pipeline.contract.manifest import DetectorDescription, Manifest, ModelClass
from coach_pipeline.contract.prompts import tokenize
from coach_pipeline.inference.prefetch import prefetched
from coach_pipeline.inference.request import ImagePrompt, prompt_texts
from coach_pipeline.inference.session import LazySession, Session
from coach_pipeline.machine import choose_device


@dataclass(eq=False)
class Question:
    """Prompts and limits, ready for the graph. Images that share one are batched together."""

    classes: list[ModelClass]
    thresholds: list[float]
    inputs: dict[str, NDArray[Any]]
    prompt_features: NDArray[np.float32] | None = None  # Known after one call.


# How to open an image, and what to ask of it.
Request = tuple[Callable[[], Image.Image], Question]


@dataclass(frozen=True)
class _Loaded:
    question: Question
    pixels: NDArray[np.uint8]
    size_wh: tuple[int, int]


class Engine:
    precision = "fp32"

    def __init__(self, folder: Path, manifest: Manifest, device: str) -> None:
        choose_device(device)
        try:
            self.description = DetectorDescription.model_validate(manifest.model_dump())
        except ValidationError as error:
            raise ModelError(
                f"{folder / files.MANIFEST} is not a detector's. Restore it or export again."
            ) from error
        tokenizer = Tokenizer.from_file(str(folder / files.TOKENIZER))
        self._folder = folder
        self._session = LazySession(folder / files.ONNX, device)
        # Not a method: that would make a cycle, and keep the session in memory after its last use.
        self.ask = lru_cache(maxsize=64)(partial(_ask, self.description, tokenizer))

    @property
    def session(self) -> Session:
        return self._session.get()

    def pose(self, request: ImagePrompt) -> Request:
        texts = prompt_texts(request.prompt)
        question = self.ask(texts, request.min_confidence, request.max_detections)
        return lambda: open_image(request.image), question

    def detect(self, requests: Iterable[Request]) -> Iterator[Detections | InputError]:
        """One result for each request, in order. An image that cannot be read yields its error."""

        def load(request: Request) -> _Loaded | InputError:
            try:
                image = request[0]()
            except InputError as error:
                return error
            return _Loaded(request[1], self.description.preprocessing.apply(image), image.size)

        size = self.description.batch_size
        loaded = prefetched(load, requests, ahead=2 * size)
        for question, group in groupby(loaded, lambda item: getattr(item, "question", None)):
            while batch := list(islice(group, size)):
                yield from (item for item in batch if isinstance(item, InputError))
                if question:
                    yield from self._run(question, [i for i in batch if isinstance(i, _Loaded)])

    def _run(self, question: Question, batch: Sequence[_Loaded]) -> Iterator[Detections]:
        cache = question.prompt_features
        if cache is None:
            cache = np.empty((0, *self.session.input_shape(graph.PROMPT_CACHE)[1:]), np.float32)
        images = np.stack([item.pixels for item in batch])
        outputs = self.session.run({"images": images, graph.PROMPT_CACHE: cache, **question.inputs})
        question.prompt_features = outputs.pop(graph.PROMPT_FEATURES)
        if not np.isfinite(outputs["scores"]).all():
            raise ModelError(
                f"{self._folder} gives NaN on {self.session.provider}. Try device cpu."
            )
        for row, item in enumerate(batch):
            one = {name: values[row] for name, values in outputs.items()}
            yield graph.read_outputs(one, question.classes, item.size_wh, question.thresholds)


def _ask(
    description: DetectorDescription,
    tokenizer: Tokenizer,
    prompts: tuple[str, ...] | None,
    min_confidence: float | None,
    limit: int,
) -> Question:
    classes = description.classes if prompts is None else _classes_for(description.classes, prompts)
    if min_confidence is None:
        stored = description.thresholds
        thresholds = [stored.get(c.name, graph.DEFAULT_THRESHOLD) for c in classes]
    else:
        thresholds = [min_confidence] * len(classes)
    ids, mask = tokenize(tokenizer, [c.prompt for c in classes])
    inputs: dict[str, NDArray[Any]] = {
        "input_ids": ids,
        "attention_mask": mask,
        "min_confidence": np.array(min(thresholds), dtype=np.float32),
        "max_detections": np.array(min(limit, 2**31), dtype=np.int64),
    }
    return Question(classes, thresholds, inputs)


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
