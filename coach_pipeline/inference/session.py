"""An ONNX Runtime session that never changes device in silence."""

import logging
import os
import threading
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from coach_pipeline.contract.errors import ModelError, SetupError
from coach_pipeline.machine import choose_device, usable_cores

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_NOT_LOADING = "ONNX Runtime does not load ({}). Install coach again."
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


class Session:
    def __init__(self, path: Path, device: str) -> None:
        chosen = choose_device(device)
        self.reason = chosen.reason
        self.fell_back = False
        if chosen.kind == "cuda":
            try:
                self._session = _open_on_cuda(path)
                return
            except SetupError as error:
                if device == "cuda":
                    raise
                self.reason, self.fell_back = f"device is auto, and {error}", True
                logging.getLogger("coach").warning("Running on the CPU: %s", self.reason)
        try:
            self._session = _open(path, [CPU])
        except ImportError as error:
            raise SetupError(_NOT_LOADING.format(error)) from error
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ModelError(f"Cannot load {path}: {error}. Copy or export it again.") from error

    @property
    def provider(self) -> str:
        return str(self._session.get_providers()[0])

    def input_shape(self, name: str) -> list[Any]:
        return list(next(i.shape for i in self._session.get_inputs() if i.name == name))

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Safe from threads: each call has a binding of its own."""
        binding = self._session.io_binding()
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        names = [output.name for output in self._session.get_outputs()]
        for name in names:
            binding.bind_output(name, "cuda" if self.provider == CUDA else "cpu")
        try:
            self._session.run_with_iobinding(binding)
        except RuntimeError as error:
            if "allocate" not in str(error) and "bad_alloc" not in str(error):
                raise
            raise SetupError(
                f"{self.provider} ran out of memory. Ask fewer prompts at once, or change device."
            ) from error
        return dict(zip(names, binding.copy_outputs_to_cpu(), strict=True))


class LazySession:
    """Opens its session at first use, and only once however many threads ask."""

    def __init__(self, path: Path, device: str) -> None:
        self._path, self._device = path, device
        self._session: Session | None = None
        self._opening = threading.Lock()

    def get(self) -> Session:
        with self._opening:
            self._session = self._session or Session(self._path, self._device)
            return self._session


def probe_provider(device: str) -> str:
    """Open the smallest model that ONNX Runtime ships, to see whether `device` really works."""
    if clash := package_clash():
        raise SetupError(clash)
    try:
        import onnxruntime.datasets
    except ImportError as error:
        raise SetupError(_NOT_LOADING.format(error)) from error
    session = Session(Path(onnxruntime.datasets.get_example("sigmoid.onnx")), device)
    return f"{onnxruntime.__version__} runs on {session.provider}."


def _open(path: Path, providers: list[Any]) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if usable_cores() < (os.cpu_count() or 1):  # Its default counts cores that we may not use.
        options.intra_op_num_threads = usable_cores()
    # Idle threads would otherwise spin on the cores that decode the next images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)


def _open_on_cuda(path: Path) -> Any:
    fix = (
        package_clash()
        or "Install coach's `cuda` extra and a driver for CUDA 13; see `coach doctor`."
    )
    try:
        import onnxruntime

        onnxruntime.preload_dlls()
        session = _open(path, [(CUDA, _CUDA_OPTIONS), CPU])
    except Exception as error:
        raise SetupError(f"ONNX Runtime cannot use the GPU ({error!s:.300}). {fix}") from error
    # A provider that fails to load is dropped with no more than a log line.
    if session.get_providers()[0] != CUDA:
        raise SetupError(f"ONNX Runtime could not load its CUDA provider. {fix}")
    return session
