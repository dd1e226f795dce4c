"""Whether a tuned model still listens to its prompt, or answers every one with what it learnt."""

from dataclasses import dataclass

import numpy as np

from coach_pipeline.contract.stored import Stored

MAX_FRACTION = 0.02


class Answers(Stored):
    """`unrelated.json`: each image's best score for each prompt of something that is not there."""

    prompts: list[str]
    scores: list[list[float]]


@dataclass(frozen=True)
class Listening:
    answers: Answers
    threshold: float

    @property
    def _fired(self) -> np.typing.NDArray[np.bool_]:
        shape = (len(self.answers.scores), len(self.answers.prompts))
        return np.array(self.answers.scores).reshape(shape) >= self.threshold

    @property
    def share(self) -> float | None:
        """Of the images, those in which any of the prompts finds something."""
        return float(self._fired.any(axis=1).mean()) if self._fired.size else None

    @property
    def passed(self) -> bool:
        return (self.share or 0) <= MAX_FRACTION

    @property
    def images_by_prompt(self) -> dict[str, int]:
        return dict(zip(self.answers.prompts, self._fired.sum(axis=0).tolist(), strict=True))

    def __str__(self) -> str:
        if self.share is None:
            return "Whether it listens to the prompt is not measurable: nothing was asked."
        finding = (
            f"{len(self.answers.prompts)} unrelated prompts find something in {self.share:.1%} of "
            f"{len(self.answers.scores)} images, at confidence {self.threshold:g}."
        )
        if self.passed:
            return f"It listens to the prompt: {finding}"
        return (
            f"It may not listen to the prompt: {finding} If those things are really there, name "
            "others in `unrelated_prompts`. If not, raise `negative_prompts` or train for longer."
        )
