"""What the commands share: results go to stdout, and all else to stderr."""

import json
import logging
import signal
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coach_pipeline.contract.errors import CoachError

if TYPE_CHECKING:
    from coach_pipeline.contract.events import Listener
    from coach_pipeline.recipes.base import AnyRecipe

NOT_PASSED = 3  # The exit status when the work was done, and the model did not pass.
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
model_option = click.option("--model", help="The recipe, or auto, in place of coach.yaml's.")
device_option = click.option(
    "--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto", show_default=True
)
set_option = click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="A parameter or setting, such as num_epochs=5, device=cuda or 'prompts.RBC=red cell'.",
)


class _Warnings(logging.Handler):
    """The library's, each shown once."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._shown:
            self._shown.add(message)
            say(f"Warning: {message}")


class Command(click.Command):
    """A user's mistake ends with its message and exit status 1, never with a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        (log := logging.getLogger("coach")).addHandler(handler := _Warnings())
        ctx.call_on_close(lambda: log.removeHandler(handler))
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly.
        except (CoachError, OSError) as error:
            if ctx.params.get("as_json"):
                print_json({"ok": False, "error": str(error)})
            raise click.ClickException(str(error)) from None


def stop_on_signals() -> None:
    """Dagster treats SIGTERM as it finds SIGINT, which a shell's background job ignores."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def gpu_reserved(device: str, purpose: str, emit: "Listener") -> AbstractContextManager[None]:
    """A GPU's memory holds one job. A CPU can be shared, so there nobody waits."""
    from coach_pipeline.execution.context import RunContext
    from coach_pipeline.execution.device_queue import acquire_device
    from coach_pipeline.runtime.session import inference_device

    if not (gpus := inference_device(device).gpus):
        return nullcontext()
    return acquire_device(RunContext(".", gpus=gpus[0]), purpose, emit)


def open_model(
    model_dir: Path, device: str, precision: str = "auto", allow_edited: bool = False
) -> tuple["AnyRecipe", Any]:
    from coach_pipeline.recipes.catalogue import find_recipe
    from coach_pipeline.runtime.model_folder import ModelFolder
    from coach_pipeline.runtime.session import Sessions
    from coach_pipeline.storage.locations import find_model

    _, model_dir = find_model(str(model_dir))
    folder = ModelFolder.open(model_dir, allow_edited)
    recipe = find_recipe(folder.manifest.recipe)
    return recipe, recipe.model_type(Sessions(folder, device, precision))


def print_json(value: object) -> None:
    click.echo(json.dumps(value, default=str))


def print_result(fields: object, plain: object, as_json: bool) -> None:
    if as_json:
        print_json(fields)
    else:
        click.echo(plain)


def say(message: str | None) -> None:
    if message:
        click.echo(message, err=True)
