"""Which recipe trains a dataset, and why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from coach_pipeline.contract.params import BaseParams
from coach_pipeline.datasets.layouts import Layout
from coach_pipeline.home.settings import Layer, merge_params, merge_settings
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.recipes.catalogue import AUTO, find_recipe
from coach_pipeline.training.base_weights import find_fetched
from coach_runtime.errors import SettingsError
from coach_runtime.models.devices import find_gpus

# Earlier releases wrote one of these into every new home, so it says nothing of a dataset's task.
_FORMER_DEFAULTS = ("owlvit", "sam3")
_OF_LAYOUT = {"sequences": "trm", "classes": "classifier", "good": "anomaly"}
_BETTER = "`--model auto` would train compact, which is smaller, faster and mostly better."
_KEEPS_UNKNOWN_DEFECTS = (
    "the live model is the most sensitive to unknown defects, and only `--model` may give that up"
)


@dataclass(frozen=True)
class ModelChoice:
    recipe: AnyRecipe
    note: str | None = None  # Why coach chose it, or what would be better.


def choose_model(
    layers: Sequence[Layer], layout_of_dataset: Callable[[], Layout], live: str | None = None
) -> ModelChoice:
    """Choose the recipe. `layers` begin with the home's, and `live` is the current recipe."""
    name = merge_settings(layers).model
    is_named = any("model" in layer.values for layer in layers[1:]) or name not in _FORMER_DEFAULTS
    if name != AUTO and is_named:
        try:
            return ModelChoice(find_recipe(name))
        except SettingsError as error:
            origin = next(layer.origin for layer in layers[::-1] if "model" in layer.values)
            raise SettingsError(f"{origin}: {error}") from None
    layout = layout_of_dataset()
    best, reason = recommend(layout, layers, live)
    if layout.kind == "unknown":  # Reading it will say what is missing.
        return ModelChoice(find_recipe(best if name == AUTO else name))
    if name != AUTO and layout.kind == "objects":
        note = f"The model is {name}. {_BETTER}" if best != best_prompted_model()[0] else None
        return ModelChoice(find_recipe(name), note)
    return ModelChoice(find_recipe(best), f"Chose {best}, because {reason}.")


def recommend(layout: Layout, layers: Sequence[Layer], live: str | None = None) -> tuple[str, str]:
    """Return what `auto` trains, and why."""
    if live == _OF_LAYOUT["good"] and layout.kind in ("classes", "masks"):
        return live, _KEEPS_UNKNOWN_DEFECTS
    if layout.kind in _OF_LAYOUT:
        return _OF_LAYOUT[layout.kind], layout.reason
    given = (layer.values.get("params") for layer in layers)
    if any(isinstance(params, dict) and params.get("prompts") for params in given):
        name, reason = best_prompted_model()
        return name, f"`prompts` are set, and {reason}"
    return "compact", f"{layout.reason}, and it learns those in minutes, on a CPU or a GPU"


def prompted_model(layers: Sequence[Layer]) -> tuple[AnyRecipe, BaseParams]:
    """Return the recipe and parameters for pre-labelling by text, whatever the layout."""
    name = merge_settings(layers).model
    if name == AUTO:
        recipe = find_recipe(best_prompted_model()[0])
        return recipe, recipe.params_type()
    recipe = find_recipe(name)
    return recipe, merge_params(layers, recipe.params_type, name)


def best_prompted_model() -> tuple[str, str]:
    """Return the best text-prompted detector for this machine, and why."""
    if not find_gpus():
        return "owlvit", "this machine has no GPU"
    if not find_fetched(str(find_recipe("sam3").base_model)):
        return "owlvit", "SAM 3's weights are not here (see `coach fetch-base sam3`)"
    return "sam3", "this machine has a GPU and SAM 3's weights"
