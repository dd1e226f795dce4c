"""What runs a graph: a small interface, and ONNX Runtime behind it, with no silent fallback."""

import ctypes
import os
import re
import sys
import threading
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from coach_runtime import files
from coach_runtime.errors import DamagedFile, ModelError, SettingsError, SetupError, unknown_name
from coach_runtime.locations import home_folder
from coach_runtime.models.devices import (
    PCI_ORDER,
    VISIBLE,
    Device,
    choose_device,
    find_gpus,
    usable_cores,
)
from coach_runtime.models.folder import ModelFolder, log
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
_NOT_LOADING = "ONNX Runtime does not load ({}). Install coach again."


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


def tensorrt_options(
    hashes: dict[str, str], ordinal: int = 0, precision: str = "fp32"
) -> dict[str, str]:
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
        "trt_fp16_enable": str(int(precision == "fp16")),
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


class NanOutput(ModelError):
    pass


class Backend(Protocol):
    """A loaded graph. This is all that a model knows of what runs it."""

    path: Path
    precision: str
    calls: int  # How many may run at once: on a CPU with cores of their own, on a GPU at most.
    failure: str  # Why the GPU failed in the last call, if it did.
    reason: str  # Why it runs on that provider.
    fell_back: bool  # Whether there may be a GPU that it does not use.

    @property
    def provider(self) -> str: ...

    def input_shape(self, name: str) -> list[Any]: ...

    def has_output(self, name: str) -> bool: ...

    def run(self, inputs: Mapping[str, Any], on_device: Collection[str] = ()) -> dict[str, Any]:
        """Call the graph, from any thread. Outputs named in `on_device` stay there, as inputs."""


class OnnxBackend:
    def __init__(
        self, folder: ModelFolder, device: str, precision: str, calls: int, gpus: str | None
    ) -> None:
        """Load the graph for so many `calls` at once, on the first of `gpus`."""
        chosen = inference_device(device, gpus)
        if device == "auto" and folder.precisions == ["int8"]:
            chosen = Device("cpu", "the folder has only int8, which is for CPUs")
        self.reason = chosen.reason
        self.fell_back = chosen.fell_back
        self.calls = calls
        self.failure = ""
        self._turn: AbstractContextManager[object] = nullcontext()
        self._folder = folder
        self._ordinal = chosen.ordinal
        if chosen.kind == "cuda":
            self._turn = threading.BoundedSemaphore(calls)
            self._choose_graph(precision, TENSORRT if device == "tensorrt" else CUDA)
            model = {**folder.manifest.hashes, "graph": self.path.name}
            try:
                options = None
                if device == "tensorrt":
                    options = tensorrt_options(model, chosen.ordinal, self.precision)
                self._session = open_on_gpu(self.path, chosen.ordinal, options)
                return
            except SetupError as error:
                if device != "auto":
                    raise
                self.reason = f"device is auto, and {error}"
                self.fell_back = True
        if self.fell_back:
            log.warning("Running on the CPU: %s", self.reason)
        self._choose_graph(precision, CPU)
        try:
            self._session = open_graph(self.path, [CPU], calls)
        except ImportError as error:
            raise SetupError(_NOT_LOADING.format(error)) from error
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ModelError(
                f"Cannot load {self.path}: {error}. Copy or export it again."
            ) from error

    @property
    def provider(self) -> str:
        return str(self._session.get_providers()[0])

    def input_shape(self, name: str) -> list[Any]:
        return list(next(i.shape for i in self._session.get_inputs() if i.name == name))

    def has_output(self, name: str) -> bool:
        return any(output.name == name for output in self._session.get_outputs())

    def run(self, inputs: Mapping[str, Any], on_device: Collection[str] = ()) -> dict[str, Any]:
        try:
            with self._turn:
                outputs = self._run(inputs, on_device)
        except RuntimeError as error:
            raise self._explained(error) from error
        self.failure = ""
        return outputs

    def _run(self, inputs: Mapping[str, Any], on_device: Collection[str]) -> dict[str, Any]:
        binding = self._session.io_binding()
        for name, value in inputs.items():
            if isinstance(value, np.ndarray):
                binding.bind_cpu_input(name, value)
            else:
                binding.bind_ortvalue_input(name, value)
        names = [output.name for output in self._session.get_outputs()]
        for name in names:
            if name in on_device and self.provider != CPU:
                binding.bind_output(name, "cuda", self._ordinal)
            else:
                binding.bind_output(name, "cpu", 0)
        self._session.run_with_iobinding(binding)
        outputs = zip(names, binding.get_outputs(), strict=True)
        return {n: value if n in on_device else np.array(value.numpy()) for n, value in outputs}

    def _explained(self, error: RuntimeError) -> Exception:
        said = " ".join(str(error).split())
        if "INVALID_ARGUMENT" in said or "invalid dimensions" in said:
            cause = f"it does not fit {self.path.name}: {said:.300}"
            return DamagedFile(self._folder.path / files.MANIFEST, cause)
        if re.search("allocate|bad_alloc|out of memory|ALLOC_FAILED", said):
            return SetupError(
                f"{self.provider} ran out of memory. Ask fewer prompts at once, or change device."
            )
        if self.provider == CPU:
            return RuntimeError(said)
        self.failure = f"The GPU has failed ({said:.300}). Start coach again, or use device cpu."
        return SetupError(self.failure)

    def _choose_graph(self, precision: str, provider: str) -> None:
        if precision == "auto":
            precision = self._folder.chosen_precision(provider)
        self.precision = precision
        self.path = self._folder.path / files.GRAPHS[precision]


class Backends:
    """One model's loaded graphs, by how many calls each takes at once. Each loads at first use."""

    def __init__(
        self, folder: ModelFolder, device: str, precision: str, gpus: str | None, for_batches: bool
    ) -> None:
        known = ["auto", *folder.precisions]
        if precision not in known:
            raise SettingsError(f"{folder.path}: {unknown_name('precision', precision, known)}")
        self.is_cpu = inference_device(device, gpus).kind == "cpu"
        self._load = partial(OnnxBackend, folder, device, precision, gpus=gpus)
        self._for_batches = for_batches
        self._by_calls: dict[int, Backend] = {}
        self._loading = threading.Lock()

    @property
    def failure(self) -> str:
        """Why the GPU failed in a graph's last call, if it did."""
        return max((one.failure for one in list(self._by_calls.values())), default="")

    def get(self, calls: int | None, batch_calls: int) -> Backend:
        """Return the one for that many calls. With None, whichever is loaded."""
        with self._loading:
            usual = batch_calls if self._for_batches else 1
            calls = calls or next(iter(self._by_calls), usual)
            if calls not in self._by_calls:
                self._by_calls[calls] = self._load(calls)
            return self._by_calls[calls]


def require_finite(backend: Backend, *outputs: Any) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise NanOutput(
            f"{backend.path} gives NaN on {backend.provider}. Try precision fp32, or device cpu."
        )


def inference_device(choice: str, gpus: str | None = "all") -> Device:
    return choose_device("cuda" if choice == "tensorrt" else choice, gpus)


def probe_provider(device: Device) -> str:
    """Open the smallest model that ONNX Runtime ships, to see whether `device` really works."""
    if clash := package_clash():
        raise SetupError(clash)
    try:
        import onnxruntime.datasets
    except ImportError as error:
        raise SetupError(_NOT_LOADING.format(error)) from error
    example = Path(onnxruntime.datasets.get_example("sigmoid.onnx"))
    session = open_on_gpu(example, device.ordinal) if device.gpus else open_graph(example, [CPU])
    return f"{onnxruntime.__version__} runs on {session.get_providers()[0]}."
