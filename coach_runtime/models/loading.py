"""Opens any recipe's model."""

import os
from importlib import metadata
from typing import Any

from coach_runtime.errors import ModelError, SettingsError, SetupError, unknown_name
from coach_runtime.models.dense_detector import DenseDetector
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.inspectors import AnomalyModel, ClassifierModel
from coach_runtime.models.model import Model
from coach_runtime.models.prompted_detector import PromptedDetector
from coach_runtime.models.trm import RecursiveModel

# One line registers a built-in recipe: its module in `recipes`, and the class that runs its models.
BUILT_IN: dict[str, type[Model]] = {
    "anomaly": AnomalyModel,
    "classifier": ClassifierModel,
    "compact": DenseDetector,
    "owlvit": PromptedDetector,
    "sam3": PromptedDetector,
    "trm": RecursiveModel,
}


def load_model(
    folder: str | os.PathLike[str],
    device: str = "auto",
    *,
    precision: str = "auto",
    allow_edited: bool = False,
) -> Any:
    """Check the files of a run, a version or an exported folder, and return its model."""
    opened = ModelFolder.open(folder, allow_edited)
    name = opened.manifest.recipe
    try:
        model_type = BUILT_IN.get(name) or load_plugin(name).model_type
    except SettingsError as error:
        raise ModelError(f"{opened.path}/model.json needs another package. {error}") from None
    return model_type.open(opened, device, precision)


def plugins() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group="coach.recipes")}


def load_plugin(name: str) -> Any:
    """Return the recipe that another package registers under that name."""
    entries = plugins()
    if name not in entries:
        raise SettingsError(unknown_name("model", name, ["auto", *BUILT_IN, *entries]))
    try:
        return entries[name].load()
    except Exception as error:
        raise SetupError(
            f"The model {name} does not load ({error!r}). Fix or uninstall the package that "
            f"provides {entries[name].value}."
        ) from error
