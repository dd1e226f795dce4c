"""A recipe: one way to solve a task. It knows nothing of reports or gates."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from coach_pipeline.contract.events import Listener
from coach_pipeline.contract.labels import Split
from coach_pipeline.contract.params import BaseParams
from coach_pipeline.tasks.base import Task
from coach_runtime.errors import ModelError
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.model import Model

M = TypeVar("M", bound=Model)
ChooseParams = Callable[[Split, Mapping[str, Any], Listener], Mapping[str, Any]]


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
class Trainable:
    """The half of a recipe that training needs."""

    name: str
    task: Task
    params_type: type[BaseParams]
    image: TrainerImage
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
    gpu_params: Mapping[str, Any] = field(default_factory=dict)  # The defaults on a GPU.
    # Takes the training split and the parameters, and returns values for those that are left open.
    choose_params: ChooseParams | None = None


@dataclass(frozen=True)
class Inferable(Generic[M]):
    """The half of a recipe that opens its models."""

    name: str
    model_type: type[M]

    def load(
        self,
        model_dir: str | os.PathLike[str],
        *,
        device: str = "auto",
        precision: str = "auto",
        allow_edited: bool = False,
    ) -> M:
        """Open a model as `load_model` does, but only one of this recipe."""
        folder = ModelFolder.open(model_dir, allow_edited)
        theirs = folder.manifest.recipe
        if theirs != self.name:
            raise ModelError(
                f"{folder.path} holds a model of {theirs}, not {self.name}. Use load_model."
            )
        return self.model_type.open(folder, device, precision)


@dataclass(frozen=True)
class Recipe(Inferable[M], Trainable):
    """Takes `name`, `task`, `params_type`, `image` and `model_type`, and the rest by keyword."""


AnyRecipe = Recipe[Any]
