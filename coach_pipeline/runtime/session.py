"""An ONNX Runtime session that never changes device in silence."""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from coach_pipeline.contract.errors import ModelError, SetupError
from coach_pipeline.runtime.devices import Device, choose_device
from coach_pipeline.runtime.providers import (
    CPU,
    CUDA,
    TENSORRT,
    open_graph,
    open_on_gpu,
    package_clash,
    tensorrt_options,
)

_NOT_LOADING = "ONNX Runtime does not load ({}). Install coach again."


def inference_device(choice: str) -> Device:
    return choose_device("cuda" if choice == "tensorrt" else choice)


class OnnxSession:
    def __init__(
        self,
        graph_for: Callable[[str], Path],
        device: str,
        hashes: Mapping[str, str] | None = None,
        calls: int = 1,
    ) -> None:
        """`graph_for` gives the file to run on a provider. TensorRT needs the model's hashes."""
        chosen = inference_device(device)
        self.reason = chosen.reason
        self.fell_back = False
        if chosen.kind == "cuda":
            self.path = graph_for(TENSORRT if device == "tensorrt" else CUDA)
            model = {**(hashes or {}), "graph": self.path.name}
            try:
                options = tensorrt_options(model) if device == "tensorrt" else None
                self._session = open_on_gpu(self.path, options)
                return
            except SetupError as error:
                if device != "auto":
                    raise
                self.reason, self.fell_back = f"device is auto, and {error}", True
                logging.getLogger("coach").warning("Running on the CPU: %s", self.reason)
        self.path = graph_for(CPU)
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

    def run(self, inputs: Mapping[str, Any], on_device: Collection[str] = ()) -> dict[str, Any]:
        """Safe from threads. Outputs named in `on_device` stay there, as inputs for later calls."""
        binding = self._session.io_binding()
        for name, value in inputs.items():
            is_array = isinstance(value, np.ndarray)
            (binding.bind_cpu_input if is_array else binding.bind_ortvalue_input)(name, value)
        names = [output.name for output in self._session.get_outputs()]
        for name in names:
            stays = name in on_device and self.provider != CPU
            binding.bind_output(name, "cuda" if stays else "cpu")
        try:
            self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            if "allocate" not in str(error) and "bad_alloc" not in str(error):
                raise
            raise SetupError(
                f"{self.provider} ran out of memory. Ask fewer prompts at once, or change device."
            ) from error
        outputs = zip(names, binding.get_outputs(), strict=True)
        return {n: value if n in on_device else np.array(value.numpy()) for n, value in outputs}


class LazySession:
    """Opens its session at first use, and only once however many threads ask."""

    def __init__(self, open_session: Callable[[], OnnxSession]) -> None:
        self._open = open_session
        self._session: OnnxSession | None = None
        self._opening = threading.Lock()

    def get(self) -> OnnxSession:
        with self._opening:
            self._session = self._session or self._open()
            return self._session


def probe_provider(device: str) -> str:
    """Open the smallest model that ONNX Runtime ships, to see whether `device` really works."""
    if clash := package_clash():
        raise SetupError(clash)
    try:
        import onnxruntime.datasets
    except ImportError as error:
        raise SetupError(_NOT_LOADING.format(error)) from error
    session = OnnxSession(lambda _: Path(onnxruntime.datasets.get_example("sigmoid.onnx")), device)
    return f"{onnxruntime.__version__} runs on {session.provider}."
