"""Optimisers and schedules."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from coach_pipeline.contract.params import Params


class Optimiser:
    """Clips the gradients and updates the weights."""

    def __init__(self, factors: Mapping[Tensor, float], params: Params, scales_loss: bool) -> None:
        """`factors` gives each weight's multiple of the learning rate."""
        self._weights = list(factors)
        self.scaler = torch.GradScaler(self._weights[0].device.type, enabled=scales_loss)
        groups = [
            {
                "params": [w for w in factors if (factors[w], w.ndim > 1) == (factor, decays)],
                "decays": decays,
                "factor": factor,
            }
            for factor in dict.fromkeys(factors.values())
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
            group["lr"] = rate * group.get("factor", 1)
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
