"""The environment variables that a local trainer inherits. All others may be secrets."""

import os
import re

_NAMES = (
    # Programs, modules and shared libraries.
    "PATH VIRTUAL_ENV CONDA_PREFIX PYTHONHOME PYTHONUSERBASE PYTHONNOUSERSITE PYTHONHASHSEED "
    "PYTHONWARNINGS LD_LIBRARY_PATH LD_PRELOAD "
    # The account and its locale.
    "HOME USER LOGNAME LANG LANGUAGE TZ PYTHONUTF8 PYTHONIOENCODING "
    # Temporary and cache folders.
    "TMPDIR TEMP TMP XDG_CACHE_HOME HF_HOME HF_HUB_CACHE TORCH_HOME TORCH_EXTENSIONS_DIR "
    "TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR PYTHONPYCACHEPREFIX PYTHONDONTWRITEBYTECODE "
    # The compilers that torch.compile calls.
    "CC CXX CPATH LIBRARY_PATH TRITON_PTXAS_PATH TRITON_LIBCUDA_PATH TORCHINDUCTOR_COMPILE_THREADS "
    # GPUs and debugging. Neither NVIDIA_ nor TORCH is a safe prefix: both also name accounts.
    "NVIDIA_VISIBLE_DEVICES NVIDIA_DRIVER_CAPABILITIES NVIDIA_TF32_OVERRIDE TORCH_CUDA_ARCH_LIST "
    "TORCH_LOGS TORCH_DISTRIBUTED_DEBUG ORT_DISABLE_TELEMETRY"
)
_PREFIXES = (
    "LC_ "
    # GPUs, and how processes reach each other.
    "CUDA_ CUBLAS_ CUDNN_ PYTORCH_ NCCL_ TORCH_NCCL_ GLOO_ "
    # Threads, maths libraries and the allocator.
    "OMP_ GOMP_ KMP_ MKL_ OPENBLAS_ NVPL_ ONEDNN_ DNNL_ ATEN_ MALLOC_"
)
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|KEY")


def inherited_variables() -> dict[str, str]:
    """Return the variables of this process that training needs."""
    return {name: value for name, value in os.environ.items() if _is_allowed(name)}


def _is_allowed(name: str) -> bool:
    if name in _NAMES.split():
        return True
    return name.startswith(tuple(_PREFIXES.split())) and not _SECRET.search(name)
