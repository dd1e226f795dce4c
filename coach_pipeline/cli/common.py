"""The options and steps that several commands share."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from coach_pipeline.contract.events import Listener
    from coach_pipeline.recipes.base import AnyRecipe

NOT_PASSED = 3  # The exit status when the work was done, and the model did not pass.
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
model_option = click.option("--model", help="The recipe, or auto, in place of coach.yaml's.")
set_option = click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="A parameter or setting, such as num_epochs=5, device=cuda or 'prompts.RBC=red cell'.",
)


def gpu_reserved(device: str, purpose: str, emit: "Listener") -> AbstractContextManager[None]:
    """Wait for the GPU and hold it, as its memory holds one job. Nobody waits for a CPU."""
    from coach_pipeline.training.context import RunContext
    from coach_pipeline.training.device_queue import acquire_device
    from coach_runtime.models.backend import inference_device

    gpus = inference_device(device).gpus
    return acquire_device(RunContext(".", gpus=gpus[0]), purpose, emit) if gpus else nullcontext()


def open_model(
    model_dir: Path, device: str, precision: str = "auto", allow_edited: bool = False
) -> tuple["AnyRecipe", Any]:
    """Return the recipe and the model of a folder, or of a dataset's name."""
    from coach_pipeline.recipes.catalogue import find_recipe
    from coach_runtime.locations import find_model
    from coach_runtime.models.folder import ModelFolder

    _, model_dir = find_model(str(model_dir))
    folder = ModelFolder.open(model_dir, allow_edited)
    recipe = find_recipe(folder.manifest.recipe)
    return recipe, recipe.model_type.open(folder, device, precision)
