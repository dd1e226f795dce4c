"""What a detector is asked."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.images import ImageSource


@dataclass(frozen=True, eq=False)
class ImagePrompt:
    """An image (a path, a file's bytes, a Pillow image or an RGB array) and what to find in it.

    `prompt` is one text or several, and defaults to the trained classes. `min_confidence`
    defaults to the thresholds stored with the model.
    """

    image: ImageSource
    prompt: str | Sequence[str] | None = None
    _: KW_ONLY
    min_confidence: float | None = None
    max_detections: int = 100

    def __post_init__(self) -> None:
        confidence, limit = self.min_confidence, self.max_detections
        if confidence is not None and not (isinstance(confidence, Real) and 0 <= confidence <= 1):
            raise InputError(f"min_confidence is {confidence!r}. Give a number from 0 to 1.")
        if not isinstance(limit, Integral) or limit < 1:
            raise InputError(f"max_detections is {limit!r}. Give a whole number from 1 up.")
        texts = prompt_texts(self.prompt)
        if texts is not None and not (
            texts and all(isinstance(t, str) and t.strip() for t in texts)
        ):
            raise InputError(f"The prompt {self.prompt!r} is empty or not text. Name what to find.")


def prompt_texts(prompt: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if prompt is None:
        return None
    return (
        (prompt,) if isinstance(prompt, str) or not hasattr(prompt, "__iter__") else tuple(prompt)
    )
