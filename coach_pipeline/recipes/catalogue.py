"""Finds a recipe by its name: built in, or from another package's entry point."""

import re
from functools import cache
from importlib import import_module

from coach_pipeline.recipes.base import AnyRecipe, Recipe
from coach_runtime.errors import SetupError
from coach_runtime.models import loading
from coach_runtime.models.folder import log

AUTO = "auto"
BUILT_IN: dict[str, AnyRecipe] = {
    name: import_module(f"coach_pipeline.recipes.{name}").RECIPE for name in loading.BUILT_IN
}


def find_recipe(name: str) -> AnyRecipe:
    """Return the named recipe. With no dataset to choose by, `auto` is the detector."""
    if name == AUTO:
        return BUILT_IN["compact"]
    if name in BUILT_IN:
        return BUILT_IN[name]
    recipe = loading.load_plugin(name)
    is_a_name = re.fullmatch(r"[a-z0-9]+([_-][a-z0-9]+)*", name)  # It becomes part of an image's.
    if not (isinstance(recipe, Recipe) and recipe.name == name and is_a_name):
        raise SetupError(
            f"The model {name} must be a Recipe, and have its entry point's name, in lower case. "
            "Fix or uninstall the package that provides it."
        )
    return recipe


@cache
def all_recipes() -> dict[str, AnyRecipe]:
    """Return the recipes that load. Another package's fault must not take the rest down."""
    recipes = {}
    for name in [*BUILT_IN, *loading.plugins()]:
        try:
            recipes[name] = find_recipe(name)
        except SetupError as error:
            log.warning("%s", error)
    return recipes
