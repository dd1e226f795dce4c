"""Mixed precision."""

import torch
from torch import nn

from coach_pipeline.contract.params import Params

_WIDE = 512  # On a CPU, casting narrower matrices costs more than bf16 saves.


def low_precision(params: Params, model: nn.Module) -> torch.dtype | None:
    """The type for matrix products, where the device has a faster one than float32."""
    weights = list(model.parameters())
    if not params.mixed_precision:
        return None
    if weights[0].is_cuda:
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_bf16 else torch.float16
    is_wide = any(weight.ndim == 2 and min(weight.shape) >= _WIDE for weight in weights)
    return torch.bfloat16 if is_wide and cpu_has_bf16() else None


def cpu_has_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    return torch.autocast(device.type, dtype=dtype, enabled=dtype is not None)
