"""What every loaded model has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from coach_pipeline.runtime.session import Sessions


class Model(ABC):
    """Load it once and call it many times, from any number of threads.

    ONNX Runtime opens the graph at first use.
    """

    def __init__(self, sessions: Sessions) -> None:
        self.sessions = sessions

    @property
    def manifest(self) -> dict[str, Any]:
        """The content of `model.json`."""
        return self.sessions.folder.manifest.as_dict()

    @property
    def provider(self) -> str:
        """The ONNX Runtime provider that really runs the model."""
        return self.sessions.get().provider

    @property
    def precision(self) -> str:
        """`fp32`, `fp16` or `int8`: the graph that really runs."""
        return self.sessions.get().precision

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """One call of the graph, with inputs and outputs by name."""
        return self.sessions.get().run(inputs)

    @abstractmethod
    def infer(self, request: Any, /) -> Any:
        """The answer to one input."""
