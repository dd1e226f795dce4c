"""What a detector's architecture provides. Training, validation and export build on it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from coach_runtime.images.decoding import Preprocessing
from coach_trainer.detection.prompts import Prompts
from coach_trainer.detection.refiner import Refiner
from coach_trainer.detection.views import Target


class Detector(nn.Module, ABC):
    preprocessing: Preprocessing
    tokenizer: Tokenizer
    inference_batch_size: int
    mask_size: int | None = None  # The side of the masks, for a model that has them.
    # In model.onnx too. That saves memory with many tokens, but ties it to ONNX Runtime.
    fuses_attention = False
    refiner: Refiner | None
    # Names where `frozen_features` ends, for the cache. None when that is not worth keeping.
    cut_point: str | None

    @abstractmethod
    def frozen_features(self, images: Tensor) -> Tensor:
        """Run the layers that training never changes, on uint8 (batch, size, size, 3)."""

    @abstractmethod
    def encode_prompts(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Run the text encoder, which training never changes."""

    @abstractmethod
    def losses(
        self, images: Tensor, features: Tensor, prompts: Prompts, targets: Sequence[Target]
    ) -> dict[str, Tensor]: ...

    @abstractmethod
    def detect(
        self,
        images: Tensor,
        features: Tensor,
        prompt_features: Tensor,
        attention_mask: Tensor,
        min_confidence: Tensor,
        max_detections: Tensor,
    ) -> tuple[Tensor, ...]:
        """Ask every image every prompt. Returns the graph's outputs, in the contract's order."""

    def detect_at_each_trust(self, *inputs: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """What `detect` would give at each of the refiner's trust levels, if there is one."""
        yield self.detect(*inputs)


def max_confident(
    scores: Tensor, min_confidence: Tensor, max_detections: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's best scores and their columns, as many as the fullest row needs."""
    ranked, columns = scores.topk(scores.shape[1])
    ranks = torch.arange(scores.shape[1], device=scores.device)
    # "Not below" keeps a NaN, so that it is noticed rather than taken for an empty image.
    wanted = ~(ranked.amax(dim=0) < min_confidence) & (ranks < max_detections)
    kept = wanted.nonzero()[:, 0]
    return ranked.index_select(1, kept), columns.index_select(1, kept)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """From (batch, n, width), the (batch, k) rows."""
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[-1]))
