"""False positives on prompts for things that are not there.

A tuned model can come to answer every prompt with what it learnt.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from coach_pipeline.contract.labels import COCO_MAX_DETECTIONS, Split
from coach_pipeline.reporting.summary import Summary
from coach_pipeline.tasks.detection.predictions import detect_samples
from coach_runtime.models.detector import DetectorModel
from coach_runtime.stored import Stored

MAX_FRACTION = 0.02
_MAX_IMAGES = 200


class UnrelatedScores(Stored):
    """`unrelated.json`: each image's best score for each prompt."""

    prompts: list[str]
    scores: list[list[float]]

    @model_validator(mode="after")
    def _require_whole_rows(self) -> Self:
        if any(len(row) != len(self.prompts) for row in self.scores):
            raise ValueError("each row needs a score for each prompt")
        return self


def choose_unrelated(model: DetectorModel, prompts: Sequence[str], split: Split) -> list[str]:
    """Return the prompts that share no word with a class."""

    def words(text: str) -> set[str]:
        return {word.removesuffix("s") for word in re.findall(r"[^\W_]+", text.casefold())}

    used = words(
        " ".join([*split.classes, *(f"{c.name} {c.prompt}" for c in model.description.classes)])
    )
    return [prompt for prompt in dict.fromkeys(prompts) if not words(prompt) & used]


def score_unrelated(model: DetectorModel, prompts: Sequence[str], split: Split) -> UnrelatedScores:
    samples = split.samples[:: -(-len(split.samples) // _MAX_IMAGES) or 1] if prompts else []
    limit = 5 if model.description.masks else COCO_MAX_DETECTIONS  # Masks are slow.
    scores = []
    for found in detect_samples(model, prompts, limit, samples) if samples else ():
        best = dict(zip(found.labels[::-1], found.scores[::-1].tolist(), strict=True))
        scores.append([best.get(prompt, 0.0) for prompt in prompts])
    return UnrelatedScores(prompts=list(prompts), scores=scores)


@dataclass(frozen=True)
class PromptCheck:
    unrelated: UnrelatedScores
    threshold: float

    @property
    def _fired(self) -> NDArray[np.bool_]:
        shape = (len(self.unrelated.scores), len(self.unrelated.prompts))
        return np.array(self.unrelated.scores).reshape(shape) >= self.threshold

    @property
    def share(self) -> float | None:
        """Of the images, those in which any of the prompts finds something."""
        return float(self._fired.any(axis=1).mean()) if self._fired.size else None

    @property
    def passed(self) -> bool:
        return (self.share or 0) <= MAX_FRACTION

    @property
    def images_by_prompt(self) -> dict[str, int]:
        return dict(zip(self.unrelated.prompts, self._fired.sum(axis=0).tolist(), strict=True))

    def summary(self) -> Summary:
        counts = self.images_by_prompt.items()
        return Summary(
            {"finding": str(self), "share_of_images": self.share},
            {"by_prompt": [{"prompt": prompt, "images": count} for prompt, count in counts]},
        )

    def __str__(self) -> str:
        if self.share is None:
            return "No unrelated prompts were tried."
        finding = (
            f"{len(self.unrelated.prompts)} unrelated prompts find something in {self.share:.1%} "
            f"of {len(self.unrelated.scores)} images, at confidence {self.threshold:g}."
        )
        if self.passed:
            return finding
        return (
            f"It may ignore the prompt: {finding} If those things are really there, name others "
            "in `unrelated_prompts`. If not, raise `negative_prompts` or train for longer."
        )
