"""`coach fetch-base` and `coach image`."""

from typing import TYPE_CHECKING

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_result
from coach_runtime.errors import SettingsError

if TYPE_CHECKING:
    from coach_pipeline.recipes.base import AnyRecipe
    from coach_pipeline.training.images import Image

model_argument = click.argument("model", required=False)
variant_option = click.option(
    "--variant", type=click.Choice(["cpu", "cuda"]), help="Default: cuda if this machine has a GPU."
)
bake_option = click.option("--bake", is_flag=True, help="The image with the base weights inside.")


def _recipe(model: str | None) -> "AnyRecipe":
    from coach_pipeline.home.layout import Home

    return Home().recipe(model)


def _base_model(recipe: "AnyRecipe") -> str:
    if recipe.base_model is None:
        raise SettingsError(f"{recipe.name} trains from scratch and has no base weights.")
    return recipe.base_model


def _current_image(model: str | None, variant: str | None, bake: bool) -> "Image":
    from coach_pipeline.cli.progress import display
    from coach_pipeline.training import base_weights, images
    from coach_runtime.models.devices import choose_device

    recipe = _recipe(model)
    with display() as show:
        base = base_weights.resolve(_base_model(recipe), show) if bake else None
        built = images.ensure(recipe, variant or choose_device("auto").kind, None, show)
        return images.bake(built, base, show) if base else built


@click.command(cls=Command)
@model_argument
@json_option
def fetch_base(model: str | None, as_json: bool) -> None:
    """Download a model's base weights, with your Hugging Face token if you have one.

    `sam2` is the one that `coach sort` outlines with.
    """
    from coach_pipeline.contract.sam2 import HUB_ID
    from coach_pipeline.training.base_weights import fetch

    folder = fetch(HUB_ID if model == "sam2" else _base_model(_recipe(model)))
    print_result({"folder": folder}, folder, as_json)


@click.group()
def image() -> None:
    """The trainer's container image. Each command builds it first if it is missing or outdated."""


@image.command(cls=Command)
@model_argument
@variant_option
@bake_option
@json_option
def build(model: str | None, variant: str | None, bake: bool, as_json: bool) -> None:
    """Build the image and print its name."""
    built = _current_image(model, variant, bake)
    print_result({"image": built.reference, "digest": built.digest}, built.reference, as_json)


@image.command(cls=Command)
@model_argument
@variant_option
@bake_option
@json_option
def digest(model: str | None, variant: str | None, bake: bool, as_json: bool) -> None:
    """Print the image's digest on this machine, which runs record."""
    built = _current_image(model, variant, bake)
    print_result({"image": built.reference, "digest": built.digest}, built.digest, as_json)


@image.command(cls=Command)
@click.argument("model")
@click.argument("destination", metavar="REGISTRY/NAME[:TAG]")
@variant_option
@bake_option
@json_option
def push(model: str, destination: str, variant: str | None, bake: bool, as_json: bool) -> None:
    """Push the image, and print the value for `image:` in coach.yaml that pins it."""
    from coach_pipeline.cli.progress import display
    from coach_pipeline.training import images

    built = _current_image(model, variant, bake)
    with display() as show:
        pinned = images.push(built, destination, show)
    print_result({"image": pinned, "digest": pinned.partition("@")[2]}, pinned, as_json)
