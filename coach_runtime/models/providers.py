"""Opens an ONNX graph on the CPU, on CUDA or on TensorRT."""

import ctypes
import os
import sys
from contextlib import redirect_stdout
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from coach_runtime.errors import SetupError
from coach_runtime.locations import home_folder
from coach_runtime.models.devices import PCI_ORDER, VISIBLE, find_gpus, usable_cores
from coach_runtime.storage import json_sha256

# ONNX Runtime's Linux builds have telemetry, which is on by default. A line's PC must not call out.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

CPU, CUDA, TENSORRT = (f"{name}ExecutionProvider" for name in ("CPU", "CUDA", "Tensorrt"))
_TENSORRT_LIBRARY = "nvinfer_10.dll" if os.name == "nt" else "libnvinfer.so.10"
_CUDA_OPTIONS = {
    "use_tf32": "0",  # TF32 moves scores in the third decimal, away from what was checked.
    "cudnn_conv_algo_search": "HEURISTIC",
}
# y = Neg(Conv(x, x)) as an ONNX file: one kernel of cuDNN's, and one of ONNX Runtime's own.
_PROBE = bytes.fromhex(
    "08083a430a0f0a01780a01781201632204436f6e760a0b0a016312017922034e65671201675a"
    "1b0a017812160a14080112100a0208080a0208080a0208030a02080362030a01794202100d"
)


def open_graph(path: Path | bytes, providers: list[Any], calls: int = 1) -> Any:
    """Open a session for so many `calls` at once, each of which brings a thread of its own."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if calls > 1 or usable_cores() < (os.cpu_count() or 1):  # Its default counts every core.
        options.intra_op_num_threads = usable_cores() - calls + 1
    # Idle threads would otherwise spin on the cores that decode the next images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)


def open_on_gpu(path: Path, ordinal: int, tensorrt: dict[str, str] | None = None) -> Any:
    """Open a session on CUDA, or on TensorRT if its options are given."""
    cuda = [(CUDA, {**_CUDA_OPTIONS, "device_id": str(ordinal)}), CPU]
    providers = [(TENSORRT, tensorrt), *cuda] if tensorrt else cuda
    os.environ.update(PCI_ORDER)
    try:
        import onnxruntime

        with redirect_stdout(sys.stderr):  # It prints what it lacks, and stdout is for results.
            onnxruntime.preload_dlls()
        session = open_graph(path, providers)
        # A provider that fails to load is dropped with no more than a log line.
        if session.get_providers()[0] != providers[0][0]:
            raise RuntimeError(f"its {providers[0][0]} does not load")
        # A session opens without cuDNN, and without code for the card. Only a call shows that.
        open_graph(_PROBE, cuda).run(None, {"x": np.ones((8, 8, 3, 3), np.float32)})
    except Exception as error:
        cause = " ".join(str(error).split()).rpartition("[ONNXRuntimeError]")[2]
        fix = package_clash() or _fix(str(error), bool(tensorrt))
        raise SetupError(f"ONNX Runtime cannot use the GPU ({cause:.300}). {fix}") from error
    return session


def tensorrt_options(hashes: dict[str, str], ordinal: int = 0) -> dict[str, str]:
    """Return the provider's options, with a cache folder for this model, GPU and libraries."""
    import onnxruntime

    # An engine fits only one of each, and TensorRT checks none.
    cards = [line.partition(" (UUID")[0] for line in find_gpus()]
    card = [cards, os.environ.get(VISIBLE), ordinal]
    key = json_sha256([hashes, card, onnxruntime.__version__, _tensorrt_build()])
    folder = home_folder() / "cache" / "tensorrt" / key[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return {
        "device_id": str(ordinal),
        "trt_engine_cache_enable": "1",
        "trt_engine_cache_path": str(folder),
        "trt_timing_cache_enable": "1",
    }


def package_clash() -> str | None:
    """Return the fix if both of ONNX Runtime's packages are installed, in one folder."""
    try:
        metadata.version("onnxruntime")
        metadata.version("onnxruntime-gpu")
    except metadata.PackageNotFoundError:
        return None
    return (
        "onnxruntime and onnxruntime-gpu are both installed, which can hide CUDA. Uninstall both, "
        "then install onnxruntime-gpu alone."
    )


def _fix(error: str, wants_tensorrt: bool) -> str:
    if any(metadata.distributions(name="onnxruntime")):
        return "This is its CPU build: uninstall it, and install 'onnxruntime-gpu[cuda,cudnn]'."
    if "no kernel image" in error:
        return "This build has no code for this card: see docs/gpus.md, or set device to cpu."
    if wants_tensorrt:
        return "Install TensorRT 10 where the system's loader finds it, or use device cuda."
    return "Install coach's `cuda` extra and a driver for CUDA 13; see `coach doctor`."


def _tensorrt_build() -> int | None:
    try:
        return int(ctypes.CDLL(_TENSORRT_LIBRARY).getInferLibVersion())
    except (OSError, AttributeError):
        return None  # Then the provider fails to load too, and says how to fix that.
