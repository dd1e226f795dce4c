"""What a recipe may offer beside Trainable and Inferable. The command line uses what it finds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TextIO, runtime_checkable


@runtime_checkable
class ChecksDatasets(Protocol):
    def check_dataset(self, folder: Path) -> dict[str, Any]:
        """For `coach check`: `ok`, `format`, `classes`, `splits` and `problems`."""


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
