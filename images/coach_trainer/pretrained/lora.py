"""LoRA adapters, by peft."""

import re

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import nn

from coach_runtime.errors import ModelError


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
