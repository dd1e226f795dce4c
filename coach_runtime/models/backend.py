"""What runs a graph: a small interface, and ONNX Runtime behind it, with no silent fallback."""

import re
import threading
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from coach_runtime import files
from coach_runtime.errors import DamagedFile, ModelError, SettingsError, SetupError, unknown_name
from coach_runtime.models.devices import Device, choose_device
from coach_runtime.models.folder import ModelFolder, log
from coach_runtime.models.providers import (
    CPU,
    CUDA,
    TENSORRT,
    open_graph,
    open_on_gpu,
    package_clash,
    tensorrt_options,
)

_NOT_LOADING = "ONNX Runtime does not load ({}). Install coach again."


class NanOutput(ModelError):
    pass


class Backend(Protocol):
    """A loaded graph. This is all that a model knows of what runs it."""

    path: Path
    precision: str
    calls: int  # How many may run at once, each with cores of its own.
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
        self,
        folder: ModelFolder,
        device: str,
        precision: str = "auto",
        calls: int = 1,
        gpus: str | None = "all",
    ) -> None:
        """Load the graph for so many `calls` at once, on the first of `gpus`."""
        chosen = inference_device(device, gpus)
        if device == "auto" and folder.precisions == ["int8"]:
            chosen = Device("cpu", "the folder has only int8, which is for CPUs")
        self.reason = chosen.reason
        self.fell_back = chosen.fell_back
        self.calls = calls
        self._folder = folder
        self._ordinal = chosen.ordinal
        if chosen.kind == "cuda":
            self._choose_graph(precision, TENSORRT if device == "tensorrt" else CUDA)
            model = {**folder.manifest.hashes, "graph": self.path.name}
            try:
                options = tensorrt_options(model, chosen.ordinal) if device == "tensorrt" else None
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
        try:
            self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            if "INVALID_ARGUMENT" in str(error) or "invalid dimensions" in str(error):
                cause = f"it does not fit {self.path.name}: {' '.join(str(error).split()):.300}"
                raise DamagedFile(self._folder.path / files.MANIFEST, cause) from error
            if not re.search("allocate|bad_alloc|out of memory|ALLOC_FAILED", str(error)):
                raise
            raise SetupError(
                f"{self.provider} ran out of memory. Ask fewer prompts at once, or change device."
            ) from error
        outputs = zip(names, binding.get_outputs(), strict=True)
        return {n: value if n in on_device else np.array(value.numpy()) for n, value in outputs}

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
