"""Finds a recipe by its name: built in, or from another package's entry point."""

import logging
import re
from functools import cache
from importlib import metadata
from typing import Protocol, runtime_checkable

from coach_pipeline.contract.errors import SettingsError, SetupError
from coach_pipeline.contract.params import unknown_name
from coach_pipeline.execution.base_weights import find_fetched
from coach_pipeline.execution.protocols import Inferable, Trainable
from coach_pipeline.recipes.owlvit import OwlVit
from coach_pipeline.recipes.sam3 import Sam3
from coach_pipeline.recipes.trm import Trm
from coach_pipeline.runtime.devices import find_gpus

ENTRY_POINTS = "coach.recipes"


@runtime_checkable
class Recipe(Trainable, Inferable, Protocol):
    pass


BUILT_IN: dict[str, Recipe] = {OwlVit.name: OwlVit, Sam3.name: Sam3, Trm.name: Trm}


def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINTS)}


def find_recipe(name: str) -> Recipe:
    if name in BUILT_IN:
        return BUILT_IN[name]
    entries = _entry_points()
    if name not in entries:
        raise SettingsError(unknown_name("model", name, [*BUILT_IN, *entries]))
    fix = f"Fix or uninstall the package that provides {entries[name].value}."
    try:
        recipe = entries[name].load()
    except Exception as error:
        raise SetupError(f"The model {name} does not load ({error!r}). {fix}") from error
    # The name becomes part of an image's name.
    if not (
        isinstance(recipe, Recipe)
        and recipe.name == name
        and re.fullmatch(r"[a-z0-9]+([_-][a-z0-9]+)*", name)
    ):
        raise SetupError(
            f"The model {name} must be Trainable and Inferable, and have its entry point's name, "
            f"in lower case. {fix}"
        )
    return recipe


@cache
def all_recipes() -> dict[str, Recipe]:
    """Those that load. Another package's fault must not take the rest down."""
    recipes = {}
    for name in [*BUILT_IN, *_entry_points()]:
        try:
            recipes[name] = find_recipe(name)
        except SetupError as error:
            logging.getLogger("coach").warning("%s", error)
    return recipes


def default_recipe() -> tuple[Recipe, str]:
    """The best model for this machine, and why."""
    if not find_gpus():
        return OwlVit, "this machine has no GPU"
    if not find_fetched(Sam3.base_model):
        return OwlVit, "SAM 3's weights are not here (see `coach fetch-base sam3`)"
    return Sam3, "this machine has a GPU and SAM 3's weights"
