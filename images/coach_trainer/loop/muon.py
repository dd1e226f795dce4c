"""Muon, for convolutions too. PyTorch's own takes only matrices, and always works in bf16."""

from typing import Any

import torch
from torch import Tensor

_MIN_SIDE = 16  # Narrower layers, such as a head's last, are left to AdamW.
_MOMENTUM = 0.95
_ITERATIONS = 3  # Five, as published, learnt no faster.
_A, _B, _C = 3.4445, -4.7750, 2.0315  # Of the Newton-Schulz polynomial.
_ADAM_RMS = 0.2  # Of a usual AdamW update, so that one learning rate suits both.


class Muon(torch.optim.AdamW):
    """Makes each wide layer's update orthogonal, and leaves the other weights to AdamW."""

    def __init__(self, groups: Any, dtype: torch.dtype, **options: Any) -> None:
        """Take AdamW's arguments, and the type in which the device multiplies fastest."""
        super().__init__(groups, **options)
        self._dtype = dtype
        # Or else a loss scaler would leave it to `step` to notice an overflow.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in filter(_is_wide, group["params"]):
                self._update(weight, group["lr"], group["weight_decay"])
        super().step()

    def _update(self, weight: Tensor, rate: float, decay: float) -> None:
        if weight.grad is None:
            return
        state = self.state[weight]
        if not state:  # AdamW loads no state that lacks a step.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
        direction = weight.grad.lerp_(state["momentum"], _MOMENTUM).movedim(1, -1)
        update = orthogonalised(direction.flatten(1).to(self._dtype))
        scale = rate * _ADAM_RMS * max(update.shape) ** 0.5
        weight.mul_(1 - rate * decay)
        weight.movedim(1, -1).sub_(update.reshape(direction.shape), alpha=scale)
        weight.grad = None


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return the matrix with its larger singular values all moved close to 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        factor = torch.addmm(gram, gram, gram, beta=_B, alpha=_C)
        matrix = torch.addmm(matrix, factor, matrix, beta=_A)
    return matrix


def _is_wide(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= _MIN_SIDE
