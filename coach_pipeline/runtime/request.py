"""What a detector is asked."""

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

from coach_pipeline.contract.errors import InputError
from coach_pipeline.vision.images import ImageSource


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
        if self.prompt is not None and not _is_text(self.prompt):
            raise InputError(f"The prompt {self.prompt!r} is empty or not text. Name what to find.")


def _is_text(prompt: str | Sequence[str]) -> bool:
    texts = prompt_texts(prompt) if isinstance(prompt, Collection) else None
    return bool(texts) and all(isinstance(text, str) and text.strip() for text in texts or ())


def prompt_texts(prompt: str | Sequence[str] | None) -> tuple[str, ...] | None:
    if prompt is None:
        return None
    return (prompt,) if isinstance(prompt, str) else tuple(prompt)
