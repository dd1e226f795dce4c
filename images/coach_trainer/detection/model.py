"""What a text-prompted detector's architecture provides, its prompts and its LoRA adapters."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from tokenizers import Tokenizer
from torch import Tensor, nn

from coach_runtime.errors import ModelError
from coach_runtime.images.decoding import Preprocessing
from coach_trainer.detection.refiner import Refiner
from coach_trainer.detection.views import Target

# Things that an inspection camera is unlikely to see, since nobody has labelled their absence.
_UNRELATED = """
    accordion airship anchor armchair avocado bagpipes balloon bathtub beehive camel candle canoe
    castle cathedral chandelier crocodile dolphin drum elephant fireplace flamingo giraffe gorilla
    hammock harp helicopter igloo kangaroo kite lighthouse lobster octopus ostrich owl panda
    parachute peacock penguin piano pineapple pretzel pumpkin pyramid rainbow rocket sailboat
    saxophone scarecrow snowman submarine sunflower surfboard teapot telescope tiger trombone
    turtle violin volcano waterfall whale windmill wolf zebra
"""


@dataclass(frozen=True)
class Prompts:
    """Encoded prompts: the classes in order, then the unrelated ones."""

    features: Tensor
    attention_mask: Tensor
    class_count: int

    def draw_unrelated(self, count: int) -> list[int]:
        drawn = torch.randperm(len(self.features) - self.class_count)[:count]
        return [self.class_count + index for index in drawn.tolist()]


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
        """Ask every image every prompt. Return the graph's outputs, in the contract's order."""

    def detect_at_each_trust(self, *inputs: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Yield what `detect` would give at each of the refiner's trust levels, if there is one."""
        yield self.detect(*inputs)


def max_confident(
    scores: Tensor, min_confidence: Tensor, max_detections: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each row's best scores and their columns, as many as the fullest row needs."""
    ranked, columns = scores.topk(scores.shape[1])
    ranks = torch.arange(scores.shape[1], device=scores.device)
    # "Not below" keeps a NaN, so that it is noticed rather than taken for an empty image.
    wanted = ~(ranked.amax(dim=0) < min_confidence) & (ranks < max_detections)
    kept = wanted.nonzero()[:, 0]
    return ranked.index_select(1, kept), columns.index_select(1, kept)


def take_rows(values: Tensor, rows: Tensor) -> Tensor:
    """Take the (batch, k) rows of (batch, n, width)."""
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[-1]))


def unrelated_prompts(class_prompts: Sequence[str]) -> list[str]:
    """Return prompts that must find nothing. Without them, a model learns to answer any prompt."""
    words = re.findall(r"[a-z]+", " ".join(class_prompts).lower())
    used = {word.removesuffix("s") for word in words}
    return [word for word in _UNRELATED.split() if word.removesuffix("s") not in used]


def add_lora(model: nn.Module, targets: dict[str, int], rank: int, alpha: float) -> None:
    """Adapt the linear layers whose full path matches each pattern, given how many there must be.

    A bare name such as `q_proj` would also match the text encoder, and a renamed layer nothing.
    """
    linear = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    paths = []
    for pattern, expected in targets.items():
        matches = [path for path in linear if re.fullmatch(pattern, path)]
        if len(matches) != expected:
            raise ModelError(
                f"The LoRA pattern {pattern} matches {len(matches)} layers, not {expected}. "
                "Use the version of transformers that coach pins."
            )
        paths += matches
    if paths:
        exactly = "|".join(map(re.escape, paths))
        config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=exactly)  # type: ignore[arg-type]
        inject_adapter_in_model(config, model)


def merge_lora(model: nn.Module) -> None:
    """Fold the adapters into their layers, so that they cost nothing at inference."""
    for path, module in list(model.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            model.set_submodule(path, module.get_base_layer())
