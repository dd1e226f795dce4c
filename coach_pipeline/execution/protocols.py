"""What coach needs from a recipe and its dataset. Everything else is written once, for all."""

import os
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from coach_pipeline.contract.events import Event
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.contract.params import Params
from coach_pipeline.reporting.summary import Parity, Summary


@dataclass(frozen=True)
class TrainerImage:
    """Where a recipe's trainer half lives."""

    entry_point: str  # "module:attribute", a callable that takes a coach_trainer Session.
    # For a recipe from another package: a folder whose Containerfile starts `FROM ${COACH_IMAGE}`.
    # The local runner puts the same folder on Python's path.
    context: Path | None = None


class Dataset(Protocol):
    @property
    def fingerprint(self) -> str:
        """Changes when, and only when, the content does."""

    def files(self) -> Iterable[Path]:
        """The real paths that the trainer reads, beside what `write` gives it."""

    def write(self, path: Path) -> None:
        """Write the run's dataset.json, in a form that the recipe's trainer half reads."""

    def summary(self) -> Summary: ...


class Trainable(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def params_type(self) -> type[Params]: ...

    @property
    def image(self) -> TrainerImage: ...

    @property
    def base_model(self) -> str | None:
        """The hub id of the weights that training starts from, if there are any."""

    def read_dataset(self, folder: Path) -> Dataset:
        """Raises DatasetError with all that is wrong."""

    def check_parity(self, run_dir: Path, manifest: dict[str, Any], device: str) -> Parity:
        """Run the fresh export. `manifest` becomes model.json only if this finds no fault."""


@runtime_checkable
class ChoosesThresholds(Protocol):
    def choose_thresholds(self, run_dir: Path, device: str) -> None:
        """Optional. Store in the manifest the ones that do best on the validation split."""


@runtime_checkable
class ChoosesPrecisions(Protocol):
    def choose_precisions(
        self, run_dir: Path, manifest: Manifest, device: str
    ) -> Generator[Event, None, Manifest]:
        """Optional. Score the export's faster graphs, and return the manifest with the choice."""


class Inferable(Protocol):
    def load(self, model_dir: str | os.PathLike[str], *, device: str = "auto") -> Any:
        """A model with `infer`. `coach predict` gives that an ImagePrompt and wants Detections."""

    def predict_validation(self, run_dir: Path, device: str) -> Summary:
        """Write predictions.json, from the exported model and the dataset's files."""

    def evaluate(self, run_dir: Path) -> Summary:
        """Score predictions.json. The summary's values become metrics.json."""
