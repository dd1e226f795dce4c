"""Runs an exported Tiny Recursive Model. The graph is one recursion; the loop is here."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coach_runtime.errors import InputError
from coach_runtime.models import trm_graph
from coach_runtime.models.backend import Backends
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.model import Model
from coach_runtime.models.trm_graph import MAX_RECURSIONS, TrmDescription

_TOKENS_IN_A_BATCH = 4096


class RecursiveModel(Model):
    def __init__(self, folder: ModelFolder, backends: Backends) -> None:
        super().__init__(folder, backends)
        self._description = self._parse(TrmDescription.parse)

    def infer(self, input_ids: Sequence[int], *, recursions: int | None = None) -> list[int]:
        """Return the answer's ids, when the model halts or after exactly `recursions`."""
        return self.infer_batch([input_ids], recursions=recursions)[0]

    def infer_batch(
        self, inputs: Iterable[Sequence[int]], *, recursions: int | None = None
    ) -> list[list[int]]:
        if recursions is not None and recursions not in range(1, MAX_RECURSIONS + 1):
            raise InputError(f"Bad recursions={recursions!r}. Give 1 to {MAX_RECURSIONS}.")
        return list(self.stream(inputs, recursions))

    def stream(
        self, inputs: Iterable[Sequence[int]], recursions: int | None = None
    ) -> Iterator[list[int]]:
        for ids in self._batches(inputs):
            found = np.empty_like(ids)
            rows = np.arange(len(ids))
            answer = latent = None
            for _ in range(recursions or self._description.recursions):
                logits, halt, answer, latent = self._recurse(ids[rows], answer, latent)
                found[rows] = logits.argmax(axis=2)
                if recursions is None:
                    going_on = halt <= trm_graph.HALT_ABOVE
                    if not going_on.any():
                        break
                    rows = rows[going_on]
                    answer = answer[going_on]
                    latent = latent[going_on]
            yield from map(self._description.shape.unpad, found.tolist())

    def first_confidences(self, inputs: Iterable[Sequence[int]]) -> NDArray[Any]:
        """Return each token's confidence and the halting score, after one recursion."""
        rows = []
        for ids in self._batches(inputs):
            logits, halt, *_ = self._recurse(ids, None, None)
            best = 1 / np.exp(logits - logits.max(axis=2, keepdims=True)).sum(axis=2)
            rows.append(np.column_stack([best, halt]))
        return np.concatenate(rows)

    def _recurse(
        self, ids: NDArray[Any], answer: NDArray[Any] | None, latent: NDArray[Any] | None
    ) -> list[NDArray[Any]]:
        if answer is None or latent is None:
            answer = latent = np.zeros((*ids.shape, self._description.width), np.float32)
        outputs = self.run(dict(zip(trm_graph.INPUTS, (ids, answer, latent), strict=True)))
        return [outputs[name] for name in trm_graph.OUTPUTS]

    def _batches(self, inputs: Iterable[Sequence[int]]) -> Iterator[NDArray[np.int64]]:
        shape = self._description.shape
        checked = map(self._check, inputs)
        while rows := list(islice(checked, max(_TOKENS_IN_A_BATCH // shape.length, 1))):
            yield shape.pad(rows)

    def _check(self, ids: Any) -> Sequence[int]:
        shape = self._description.shape
        if (
            isinstance(ids, Sequence | np.ndarray)
            and 1 <= len(ids) <= shape.length
            and all(np.isscalar(id_) and id_ in range(shape.vocabulary_size) for id_ in ids)
        ):
            return list(ids)
        raise InputError(
            f"Bad input_ids {ids!r:.80}. This model takes a list of 1 to {shape.length} ids, "
            f"each from 0 to {shape.vocabulary_size - 1}."
        )
