"""A stand-in for a GPU: it takes a millisecond of no core's time, and repeats real outputs."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from coach_runtime.models import backend
from coach_runtime.models.devices import Device

GRAPH_SECONDS = 0.001


class StandInGpu:
    """With `fault` set, every call fails as CUDA's do after an illegal address."""

    def __init__(self) -> None:
        self.fault = ""
        self.most_at_once = 0
        self.first_outputs: dict[Path, list[Any]] = {}  # Of each graph.
        self._waiting: list[object] = []
        self._card = threading.Lock()

    @contextmanager
    def installed(self) -> Iterator[None]:
        device = Device("cuda", "a stand-in", ("0",))
        with (
            mock.patch.object(backend, "inference_device", return_value=device),
            mock.patch.object(backend, "open_on_gpu", lambda path, *_: _Session(self, path)),
        ):
            yield

    def compute(self) -> None:
        if self.fault:
            raise RuntimeError(self.fault)
        self._waiting.append(None)
        self.most_at_once = max(self.most_at_once, len(self._waiting))
        with self._card:
            time.sleep(GRAPH_SECONDS)
        self._waiting.pop()


class _Session:
    """It gives every image the outputs of the first that any session of its graph saw."""

    def __init__(self, gpu: StandInGpu, path: Path) -> None:
        self._gpu = gpu
        self._real = backend.open_graph(path, [backend.CPU])
        self._first = gpu.first_outputs.setdefault(path.resolve(), [])
        self.get_inputs = self._real.get_inputs
        self.get_outputs = self._real.get_outputs
        self._outputs = cache(lambda rows: [one.repeat(rows, axis=0) for one in self._first])

    def get_providers(self) -> list[str]:
        return [backend.CUDA]

    def io_binding(self) -> "_Binding":
        return _Binding()

    def run_with_iobinding(self, binding: "_Binding") -> None:
        if not self._first:
            self._first[:] = [one[:1] for one in self._real.run(None, binding.inputs)]
        self._gpu.compute()
        binding.outputs = self._outputs(len(binding.inputs.get("images", [None])))


class _Binding:
    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: list[Any] = []
        self.bind_cpu_input = self.inputs.__setitem__

    def bind_output(self, *_: object) -> None:
        pass

    def get_outputs(self) -> list["_Value"]:
        return [one.view(_Value) for one in self.outputs]


class _Value(np.ndarray[Any, Any]):
    def numpy(self) -> "_Value":
        return self
