"""Opens an ONNX graph on the CPU, on CUDA or on TensorRT."""

import ctypes
import os
from importlib import metadata
from pathlib import Path
from typing import Any

from coach_pipeline.contract.errors import SetupError
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.runtime.devices import find_gpus, usable_cores
from coach_pipeline.storage.locations import home_folder

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
_CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 moves scores in the third decimal, away from what was checked.
    "cudnn_conv_algo_search": "HEURISTIC",
}


def package_clash() -> str | None:
    """The two packages write to one folder, and the later one wins."""
    try:
        metadata.version("onnxruntime"), metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        return None
    return (
        "onnxruntime and onnxruntime-gpu are both installed, which can hide CUDA. Uninstall both, "
        "then install onnxruntime-gpu alone."
    )


def open_graph(path: Path, providers: list[Any], calls: int = 1) -> Any:
    """`calls` is how many will run at once. Each brings a thread of its own."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if calls > 1 or usable_cores() < (os.cpu_count() or 1):  # Its default counts every core.
        options.intra_op_num_threads = usable_cores() - calls + 1
    # Idle threads would otherwise spin on the cores that decode the next images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)


def open_on_gpu(path: Path, tensorrt: dict[str, str] | None) -> Any:
    """On CUDA, or with TensorRT's options on that."""
    wanted, providers = "CUDA", [(CUDA, _CUDA_OPTIONS), CPU]
    fix = "Install coach's `cuda` extra and a driver for CUDA 13; see `coach doctor`."
    if tensorrt is not None:
        wanted, providers = "TensorRT", [(TENSORRT, tensorrt), *providers]
        fix = "Install TensorRT 10 where the system's loader finds it, or use device cuda."
    fix = package_clash() or fix
    try:
        import onnxruntime

        onnxruntime.preload_dlls()
        session = open_graph(path, providers)
    except Exception as error:
        raise SetupError(f"ONNX Runtime cannot use the GPU ({error!s:.300}). {fix}") from error
    # A provider that fails to load is dropped with no more than a log line.
    if session.get_providers()[0] != providers[0][0]:
        raise SetupError(f"ONNX Runtime could not load its {wanted} provider. {fix}")
    return session


def tensorrt_options(hashes: dict[str, str]) -> dict[str, str]:
    """An engine fits one model, GPU and version of each library, and TensorRT checks none."""
    import onnxruntime

    cards = [line.partition(" (UUID")[0] for line in find_gpus()]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    key = json_sha256([hashes, cards, visible, onnxruntime.__version__, _tensorrt_build()])
    folder = home_folder() / "cache" / "tensorrt" / key[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return {
        "trt_engine_cache_enable": "1",
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": "1",
    }


def _tensorrt_build() -> int | None:
    try:
        return int(ctypes.CDLL("libnvinfer.so.10").getInferLibVersion())
    except (OSError, AttributeError):
        return None  # Then the provider fails to load too, and says how to fix that.
