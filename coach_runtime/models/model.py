"""What every loaded model has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeVar

from numpy.typing import NDArray

from coach_runtime.models.backend import Backend, Backends
from coach_runtime.models.devices import usable_cores
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.manifest import Manifest

_MAX_CALLS = 4
_GPU_CALLS = 2  # So that one's transfer overlaps the other's work.
_MAX_GPU_WORKERS = 16
T = TypeVar("T")


class Model(ABC):
    """Load it once and call it many times, from any number of threads.

    ONNX Runtime opens the graph at first use.
    """

    is_light = False  # Whether several calls at once, or larger batches, fit in memory.

    def __init__(self, folder: ModelFolder, backends: Backends) -> None:
        self.folder = folder
        self._backends = backends

    @classmethod
    def open(
        cls,
        folder: ModelFolder,
        device: str = "auto",
        precision: str = "auto",
        *,
        gpus: str | None = "all",
        for_batches: bool = False,
    ) -> Self:
        """Return the folder's model. One that is `for_batches` favours throughput over latency."""
        return cls(folder, Backends(folder, device, precision, gpus, for_batches))

    def with_manifest(self, manifest: Manifest) -> Self:
        """Return this model with other thresholds or rules, on the graph that is loaded."""
        return type(self)(replace(self.folder, manifest=manifest), self._backends)

    @abstractmethod
    def infer(self, request: Any, /) -> Any:
        """Return the answer to one input."""

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Call the graph once, with inputs and outputs by name."""
        return self.backend().run(inputs)

    def backend(self, calls: int | None = None) -> Backend:
        """Return the graph, loaded for that many calls at once. By default, whichever is loaded."""
        if not self.is_on_cpu:  # The card holds one copy, whatever the work.
            calls = _GPU_CALLS if self.is_light else 1
        return self._backends.get(calls, self.batch_calls)

    @cached_property
    def batch_calls(self) -> int:
        """How many inputs at once get through many fastest."""
        if not self.is_on_cpu:  # The cores prepare and finish other inputs while the graph runs.
            return min(usable_cores() + 1, _MAX_GPU_WORKERS) if self.is_light else 2
        # Calls side by side waste less than threads that wait for each other at every operator.
        return min(usable_cores(), _MAX_CALLS) if self.is_light else 1

    @property
    def device_failure(self) -> str:
        """Why the GPU failed in the last call, if it did. Most such faults last until a restart."""
        return self._backends.failure

    @property
    def is_on_cpu(self) -> bool:
        return self._backends.is_cpu

    @property
    def manifest(self) -> dict[str, Any]:
        """The content of `model.json`."""
        return self.folder.manifest.as_dict()

    @property
    def provider(self) -> str:
        """The ONNX Runtime provider that really runs the model."""
        return self.backend().provider

    @property
    def precision(self) -> str:
        """`fp32`, `fp16` or `int8`: the graph that really runs."""
        return self.backend().precision

    def _parse(self, parser: Callable[[dict[str, Any]], T]) -> T:
        return self.folder.manifest.parse(self.folder.path, parser)
