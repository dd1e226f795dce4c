"""AdamW with warm-up, cosine decay and mixed precision."""

import math

import torch
from torch import nn

from coach_pipeline.contract.params import Params
from coach_trainer.loop.weights import trainable


def adamw(model: nn.Module, params: Params) -> torch.optim.AdamW:
    weights = trainable(model).values()
    groups = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": params.weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=params.learning_rate, fused=True)


def learning_rate(params: Params, steps_done: int, total_steps: int) -> float:
    warmup = round(params.warmup_fraction * total_steps)
    if steps_done < warmup:
        return params.learning_rate * (steps_done + 1) / warmup
    decayed = (steps_done - warmup) / (total_steps - warmup)
    return params.learning_rate * (1 + math.cos(math.pi * decayed)) / 2


def autocast(params: Params, device: torch.device) -> torch.autocast:
    enabled = params.mixed_precision and device.type == "cuda"
    dtype = torch.float16 if needs_loss_scaling(params, device) else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype, enabled=enabled)


def needs_loss_scaling(params: Params, device: torch.device) -> bool:
    return (
        params.mixed_precision
        and device.type == "cuda"
        and not torch.cuda.is_bf16_supported(including_emulation=False)
    )
