"""Faster arithmetic for PyTorch: mixed precision, and frozen linear layers in int8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from coach_pipeline.contract.params import Params

_WIDE = 512  # On a CPU, casting narrower matrices costs more than bf16 saves.
# Without VNNI, x86 adds pairs of products in 16 bits, which weights beyond this would overflow.
MAX_WEIGHT = 64


def low_precision(
    params: Params, model: nn.Module, is_convolutional: bool = False
) -> torch.dtype | None:
    """Return the type for matrix products, if the device has a faster one than float32."""
    weights = list(model.parameters())
    if not params.mixed_precision:
        return None
    if weights[0].is_cuda:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    is_wide = any(weight.ndim == 2 and min(weight.shape) >= _WIDE for weight in weights)
    features = torch.cpu.get_capabilities()
    on_x86 = features.get("avx512_bf16") or features.get("amx_bf16")
    if is_convolutional:  # Arm's gradients of convolutions have not been timed.
        return torch.bfloat16 if on_x86 else None
    return torch.bfloat16 if is_wide and (on_x86 or features.get("bf16")) else None


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)


def round_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round (outputs, inputs) to int8. Return the integers, and a scale for each output."""
    scales = weight.abs().amax(dim=1).clamp(min=1e-12) / MAX_WEIGHT
    return (weight / scales[:, None]).round().to(torch.int8), scales


class Int8Linears(TorchFunctionMode):
    """Runs linear layers in int8, which a CPU multiplies twice as fast or more.

    Each token has a scale of its own, so no result depends on the rest of its batch.
    """

    def __init__(self) -> None:
        super().__init__()
        self._packed: dict[Tensor, tuple[Tensor, Tensor, Tensor]] = {}

    @classmethod
    def work_here(cls) -> bool:
        try:
            with cls():
                result = functional.linear(torch.ones(2, 16), torch.ones(16, 16))
        except (RuntimeError, AttributeError):  # PyTorch was built without oneDNN.
            return False
        return torch.allclose(result, torch.tensor(16.0), rtol=0.01)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._linear if func is functional.linear else func)(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight not in self._packed:
            integers, scales = round_weight(weight)
            packed = torch.ops.onednn.qlinear_prepack(integers, None)
            self._packed[weight] = packed, scales, torch.zeros(len(scales), dtype=torch.long)
        tokens = input.reshape(-1, input.shape[-1])
        low, high = tokens.amin(dim=1, keepdim=True), tokens.amax(dim=1, keepdim=True)
        steps = torch.maximum(-low, high).clamp(min=1e-12) / 127
        rounded = torch.addcmul(torch.tensor(128.5), tokens, 1 / steps).to(torch.uint8)
        output: Tensor = torch.ops.onednn.qlinear_pointwise(
            rounded, 1.0, 128, *self._packed[weight], None, 1.0, 0, torch.float32, "none", [], ""
        )
        torch.addcmul(torch.zeros(1) if bias is None else bias, output, steps, out=output)
        return output.reshape(*input.shape[:-1], -1)
