"""The inputs and outputs of `trm`'s graph, and what it adds to the manifest."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coach_runtime.errors import require_number

INPUTS = ("input_ids", "answer", "latent")
OUTPUTS = ("logits", "halt", "next_answer", "next_latent")
HALT_ABOVE = 0.5
MAX_RECURSIONS = 1024


@dataclass(frozen=True)
class TokenShape:
    """Ids run from 0 to below `vocabulary_size`, which is itself the id that pads to `length`."""

    vocabulary_size: int
    length: int

    def pad(self, rows: Sequence[Sequence[int]]) -> NDArray[np.int64]:
        padded = np.full((len(rows), self.length), self.vocabulary_size, dtype=np.int64)
        for row, ids in zip(padded, rows, strict=True):
            row[: len(ids)] = ids
        return padded

    def unpad(self, ids: Sequence[int]) -> list[int]:
        """Return the ids before the first pad."""
        ended = [*ids, self.vocabulary_size]
        return ended[: ended.index(self.vocabulary_size)]


@dataclass(frozen=True)
class TrmDescription:
    shape: TokenShape
    width: int
    recursions: int

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        shape = TokenShape(**fields["shape"])
        for name, value in {**vars(shape), "width": fields["width"]}.items():
            require_number(name, value, 1, 2**16)
        require_number("recursions", fields["recursions"], 1, MAX_RECURSIONS)
        return cls(shape, fields["width"], fields["recursions"])
