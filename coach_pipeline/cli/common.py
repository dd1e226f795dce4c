"""What the commands share: results go to stdout, and all else to stderr."""

import json
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from coach_pipeline.contract.errors import CoachError, InputError

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
model_option = click.option("--model", help="The recipe, in place of coach.yaml's.")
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


class Command(click.Command):
    """A user's mistake ends with its message and exit status 1, never with a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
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


def check_output(out: Path | None) -> None:
    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"Cannot write {out}. Give --out a file in a folder that exists.")


@contextmanager
def gpu_reserved(device: str, purpose: str) -> Iterator[None]:
    """A GPU's memory holds one job. A CPU can be shared, so there nobody waits."""
    from coach_pipeline.cli.progress import watch
    from coach_pipeline.execution.context import RunContext
    from coach_pipeline.execution.device_queue import acquire_device
    from coach_pipeline.runtime.session import inference_device

    with ExitStack() as turn:
        if inference_device(device).kind == "cuda":
            watch(acquire_device(turn, RunContext(".", gpus="0"), purpose))
        yield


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
