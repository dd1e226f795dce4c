"""Optimisers, schedules and mixed precision."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coach_pipeline.contract.params import Params


class Optimiser:
    """Clips the gradients and updates the weights."""

    def __init__(self, weights: Sequence[Tensor], params: Params) -> None:
        self._weights, device = weights, weights[0].device
        self.scaler = torch.GradScaler(device.type, enabled=_needs_loss_scaling(params, device))
        groups = [
            {"params": [w for w in weights if (w.ndim > 1) == decays], "decays": decays}
            for decays in (True, False)
        ]
        self._torch: torch.optim.Optimizer
        if params.optimizer == "sgd":
            self._torch = torch.optim.SGD(
                groups, momentum=params.momentum, nesterov=params.nesterov and params.momentum > 0
            )
        else:
            kind = torch.optim.AdamW if params.optimizer == "adamw" else torch.optim.Adam
            betas = (params.momentum, params.beta2)
            self._torch = kind(groups, betas=betas, eps=params.epsilon, fused=True)

    def step(self, params: Params, rate: float) -> bool:
        """False, with no weight changed, if a gradient is NaN or infinite."""
        for group in self._torch.param_groups:
            group["lr"] = rate
            group["weight_decay"] = params.weight_decay if group["decays"] else 0.0
        self.scaler.unscale_(self._torch)
        norm = torch.nn.utils.clip_grad_norm_(self._weights, params.max_grad_norm or math.inf)
        # With loss scaling an overflow is routine, and the scaler skips the step.
        sound = self.scaler.is_enabled() or bool(norm.isfinite())
        if sound:
            self.scaler.step(self._torch)
            self.scaler.update()
        self._torch.zero_grad()
        return sound

    def state_dict(self) -> dict[str, Any]:
        return {"optimiser": self._torch.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._torch.load_state_dict(state["optimiser"])
        if state["scaler"]:  # Empty if it was saved on a device that needed none.
            self.scaler.load_state_dict(state["scaler"])


def learning_rate(params: Params, steps_done: int, total_steps: int, set_at: int | None) -> float:
    """A rate that was set live holds at once, and decays from there."""
    peak_at = round(params.warmup_fraction * total_steps) if set_at is None else set_at
    if steps_done < peak_at:
        return params.learning_rate * (steps_done + 1) / peak_at
    done = (steps_done - peak_at) / (total_steps - peak_at)
    shapes = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return params.learning_rate * shapes[params.schedule]


def autocast(params: Params, device: torch.device) -> torch.autocast:
    enabled = params.mixed_precision and device.type == "cuda"
    dtype = torch.float16 if _needs_loss_scaling(params, device) else torch.bfloat16
    return torch.autocast(device.type, dtype=dtype, enabled=enabled)


def _needs_loss_scaling(params: Params, device: torch.device) -> bool:
    return (
        params.mixed_precision
        and device.type == "cuda"
        and not torch.cuda.is_bf16_supported(including_emulation=False)
    )
