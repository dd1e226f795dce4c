"""Runs a detector over a labelled split."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from coach_pipeline.contract.errors import InputError, ModelError
from coach_pipeline.runtime.engine import Engine
from coach_pipeline.runtime.prompts import PromptBatch
from coach_pipeline.tasks.detection.unrelated_prompts import Answers
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.detector_graph import COCO_MAX_DETECTIONS
from coach_pipeline.vision.labels import Id, Sample, Split

_LISTENING_IMAGES = 200


def detect(
    engine: Engine, classes: Sequence[str], split: Split, ask_for_all: bool = False
) -> Iterator[tuple[Sample, Detections]]:
    """With no threshold, since AP measures the whole ranking, and in the split's own ids.

    The model is asked for those of the classes that it was trained on, or for all by name.
    """
    trained = [class_.name for class_ in engine.description.classes]
    names = [name for name in trained if name in classes]
    if ask_for_all:
        names += [name for name in classes if name not in trained]
    if not names:
        raise ModelError("The model knows none of this dataset's classes. Check their names.")
    question, ids = engine.ask(tuple(names), 0.0, COCO_MAX_DETECTIONS), dict[str, Id]()
    for name in names:  # A name can be the model's prompt for a class that it calls otherwise.
        (class_,) = engine.ask((name,), 0.0, COCO_MAX_DETECTIONS).classes
        ids.setdefault(class_.name, split.category_ids[classes.index(name)])
    for sample, found in _answers(engine, question, split.samples):
        yield sample, replace(found, category_ids=tuple(ids[name] for name in found.labels))


def results_of(found: Iterator[tuple[Sample, Detections]]) -> list[dict[str, Any]]:
    return [result for sample, one in found for result in one.to_coco(sample.id)]


def unrelated(engine: Engine, prompts: Sequence[str]) -> list[str]:
    """Those that share no word with a class."""

    def words(text: str) -> set[str]:
        return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", text.casefold())}

    used = words(" ".join(f"{c.name} {c.prompt}" for c in engine.description.classes))
    return [prompt for prompt in dict.fromkeys(prompts) if not words(prompt) & used]


def ask_unrelated(engine: Engine, prompts: Sequence[str], split: Split) -> Answers:
    samples = split.samples[:: -(-len(split.samples) // _LISTENING_IMAGES) or 1]
    best = [dict.fromkeys(prompts, 0.0) for _ in samples]
    at_once = 5 if engine.description.masks else 20  # Each prompt's masks take memory.
    for start in range(0, len(prompts), at_once):
        limit = 5 if engine.description.masks else COCO_MAX_DETECTIONS
        question = engine.ask(tuple(prompts[start : start + at_once]), 0.0, limit)
        for scores, (_, found) in zip(best, _answers(engine, question, samples), strict=True):
            scores |= dict(zip(found.labels[::-1], found.scores[::-1].tolist(), strict=True))
    return Answers(prompts=list(prompts), scores=[list(scores.values()) for scores in best])


def _answers(
    engine: Engine, question: PromptBatch, samples: Sequence[Sample]
) -> Iterator[tuple[Sample, Detections]]:
    results = engine.detect((sample.open, question) for sample in samples)
    for sample, found in zip(samples, results, strict=True):
        if isinstance(found, InputError):
            raise found
        yield sample, found
