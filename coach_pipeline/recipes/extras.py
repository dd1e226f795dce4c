"""What a recipe may offer beside Trainable and Inferable. coach uses what it finds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TextIO, runtime_checkable

from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.datasets.reading import Reading
from coach_pipeline.execution.protocols import Dataset


@runtime_checkable
class ChecksDatasets(Protocol):
    def check_dataset(self, folder: Path) -> dict[str, Any]:
        """For `coach check`: `ok`, `format`, `classes`, `splits` and `problems`."""


@runtime_checkable
class ReadsImages(Protocol):
    """In place of `read_dataset` and `check_dataset`, to follow coach.yaml and report progress."""

    def read_images(self, folder: Path, how: Reading) -> Dataset: ...

    def check_images(self, folder: Path, how: Reading) -> dict[str, Any]: ...


@runtime_checkable
class HasDemo(Protocol):
    @property
    def demo_name(self) -> str: ...

    def write_demo(self, folder: Path) -> None:
        """For `coach demo`: generate a small dataset."""


@runtime_checkable
class PredictsFiles(Protocol):
    def predict_files(
        self, model_dir: Path, paths: Sequence[Path], out: TextIO, device: str
    ) -> int:
        """For `coach predict`, where inputs are not images. Returns the number of answers."""


@runtime_checkable
class KeysUntunedModels(Protocol):
    def untuned_key(self, manifest: Manifest) -> object:
        """All that shapes the untuned graph, beside weights and image, so that runs share one."""


@runtime_checkable
class KeysValidation(Protocol):
    def validation_key(self, run_dir: Path) -> object:
        """Changes only with the validation split, so that the gate scores a model once on it."""
