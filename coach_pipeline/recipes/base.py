"""A recipe: one way to solve a task. It knows nothing of reports or gates."""

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.json_files import read_json, write_json
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.contract.params import BaseParams
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.summary import Parity, Summary
from coach_pipeline.runtime.model import Model
from coach_pipeline.runtime.model_folder import ModelFolder
from coach_pipeline.runtime.session import Sessions
from coach_pipeline.tasks.base import Dataset, Task

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class TrainerImage:
    """Where a recipe's trainer half lives."""

    entry_point: str  # "module:attribute", a callable that takes a coach_trainer Session.
    # For a recipe from another package: a folder whose Containerfile starts `FROM ${COACH_IMAGE}`.
    # The local runner puts the same folder on Python's path.
    context: Path | None = None


@dataclass(frozen=True, eq=False)
class ZeroShot:
    """How the base weights pre-label images, untuned."""

    params: Mapping[str, Any]
    threshold: float


@dataclass(frozen=True)
class Recipe(Generic[M]):
    name: str
    task: Task
    params_type: type[BaseParams]
    image: TrainerImage
    model_type: type[M]
    _: KW_ONLY
    # Raise it with any change to what training or the export gives, so that work is done again.
    revision: int = 1
    base_model: str | None = None  # The hub id of the weights that training starts from.
    # If only these parameters shape the untuned graph, runs on any dataset can share one.
    untuned_params: tuple[str, ...] | None = None
    zero_shot: ZeroShot | None = None
    has_untuned: bool = True  # Whether the model is worth scoring before it is trained.
    has_masks: bool = True  # For a detector: whether it learns masks, where the labels have them.
    cpu_processes: int = 1  # By default, where there are that many cores.

    def load(
        self,
        model_dir: str | os.PathLike[str],
        *,
        device: str = "auto",
        precision: str = "auto",
        allow_edited: bool = False,
    ) -> M:
        """As `load_model`, but only a model of this recipe."""
        folder = ModelFolder.open(model_dir, allow_edited)
        if (theirs := folder.manifest.recipe) != self.name:
            raise ModelError(
                f"{folder.path} holds a model of {theirs}, not {self.name}. Use load_model."
            )
        return self.model_type(Sessions(folder, device, precision))

    # For programs that use a built-in recipe as a Trainable or an Inferable.

    def read_dataset(self, folder: Path) -> Dataset:
        return self.task.read_dataset(folder, ReadOptions())

    def check_parity(self, run_dir: Path, manifest: dict[str, Any], device: str) -> Parity:
        folder = ModelFolder(run_dir, Manifest.of(manifest))
        model = self.model_type(Sessions(folder, device, "fp32"))
        valid = self.task.read_splits(run_dir / files.DATASET)["valid"]
        return self.task.check_parity(
            run_dir, model, valid, lambda: self.task.predict(model, valid)
        )

    def predict_validation(self, run_dir: Path, device: str) -> Summary:
        valid = self.task.read_splits(run_dir / files.DATASET)["valid"]
        predictions, speed = self.task.predict_timed(self.load(run_dir, device=device), valid)
        write_json(run_dir / files.PREDICTIONS, predictions)
        return Summary(speed)

    def evaluate(self, run_dir: Path) -> Summary:
        valid = self.task.read_splits(run_dir / files.DATASET)["valid"]
        return self.task.score(valid, read_json(run_dir / files.PREDICTIONS))


AnyRecipe = Recipe[Any]
