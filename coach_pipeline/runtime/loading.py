"""Opens any recipe's model."""

import os
from importlib import metadata
from typing import Any

from coach_pipeline.contract.errors import ModelError, SettingsError, SetupError, unknown_name
from coach_pipeline.runtime.detector import DenseDetectorModel, DetectorModel
from coach_pipeline.runtime.inspectors import AnomalyModel, ClassifierModel
from coach_pipeline.runtime.model import Model
from coach_pipeline.runtime.model_folder import ModelFolder
from coach_pipeline.runtime.recursive import RecursiveModel
from coach_pipeline.runtime.session import Sessions

# One line registers a built-in recipe: its module in `recipes`, and the class that runs its models.
BUILT_IN: dict[str, type[Model]] = {
    "anomaly": AnomalyModel,
    "classifier": ClassifierModel,
    "compact": DenseDetectorModel,
    "owlvit": DetectorModel,
    "sam3": DetectorModel,
    "trm": RecursiveModel,
}


def load_model(
    folder: str | os.PathLike[str],
    device: str = "auto",
    *,
    precision: str = "auto",
    allow_edited: bool = False,
) -> Any:
    """The model in a run, a version or an exported folder, once its files have been checked."""
    opened = ModelFolder.open(folder, allow_edited)
    if (name := opened.manifest.recipe) in BUILT_IN:
        return BUILT_IN[name](Sessions(opened, device, precision))
    try:
        recipe = load_plugin(name)
    except SettingsError as error:
        raise ModelError(f"{opened.path}/model.json needs another package. {error}") from None
    # A recipe that was written for an earlier release takes no precision.
    options: dict[str, Any] = {} if precision == "auto" else {"precision": precision}
    options |= {"allow_edited": True} if opened.is_edited else {}
    return recipe.load(opened.path, device=device, **options)


def plugins() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group="coach.recipes")}


def load_plugin(name: str) -> Any:
    """The recipe that another package registers under that name."""
    if name not in (entries := plugins()):
        raise SettingsError(unknown_name("model", name, ["auto", *BUILT_IN, *entries]))
    try:
        return entries[name].load()
    except Exception as error:
        raise SetupError(
            f"The model {name} does not load ({error!r}). Fix or uninstall the package that "
            f"provides {entries[name].value}."
        ) from error
