"""Finds a recipe by its name."""

from typing import Protocol

from coach_pipeline.contract.errors import SettingsError
from coach_pipeline.contract.params import unknown_name
from coach_pipeline.models.owlvit import OwlVit
from coach_pipeline.training.protocols import Inferable, Trainable


class Recipe(Trainable, Inferable, Protocol):
    pass


def all_recipes() -> dict[str, Recipe]:
    return {OwlVit.name: OwlVit}


def find_recipe(name: str) -> Recipe:
    recipes = all_recipes()
    if name not in recipes:
        raise SettingsError(unknown_name("model", name, recipes))
    return recipes[name]


def default_recipe() -> tuple[Recipe, str]:
    """The best model for this machine, and why."""
    return OwlVit, "its weights are open and it trains on a CPU"
