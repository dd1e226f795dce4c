"""Prompts as token ids, the same in training and inference."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from coach_runtime.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer


def read_tokenizer(path: Path) -> "Tokenizer":
    from tokenizers import Tokenizer  # A model without prompts runs without it.

    tokenizer = Tokenizer.from_file(str(path))
    # From tokenizers 1.0, only a compiled one encodes.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def tokenize(
    tokenizer: "Tokenizer", prompts: Sequence[str]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return ids and their attention mask, both (prompts, the tokenizer's padded length).

    A long prompt is refused rather than cut, since a cut one asks for something else.
    """
    limit = len(tokenizer.encode("").ids)  # All padding.
    encodings = []
    for prompt in prompts:
        if not isinstance(prompt, str) or not prompt.strip():
            raise InputError(f"The prompt {prompt!r} is empty or not text. Name what to find.")
        encoding = tokenizer.encode(prompt.encode(errors="replace").decode())
        if len(encoding.ids) > limit:
            raise InputError(
                f"The prompt {prompt!r:.80} has {len(encoding.ids)} tokens, and the model's "
                f"limit is {limit}, start and end included. Shorten it."
            )
        encodings.append(encoding)
    return (
        np.array([encoding.ids for encoding in encodings], dtype=np.int64),
        np.array([encoding.attention_mask for encoding in encodings], dtype=np.int64),
    )
