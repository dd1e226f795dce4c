"""How a command talks to its user: results go to stdout, and all else to stderr."""

import json
import logging
import signal
from functools import cache
from typing import Any

import click

from coach_runtime.errors import CoachError

device_option = click.option(
    "--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto", show_default=True
)


class Command(click.Command):
    """A command that ends a user's mistake with its message and exit status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        log = logging.getLogger("coach")
        handler = _Warnings()
        log.addHandler(handler)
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
    """Raise KeyboardInterrupt on SIGINT and SIGTERM, even in a shell's background job."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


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


class _Warnings(logging.Handler):
    """Shows each of the library's warnings once."""

    def __init__(self) -> None:
        super().__init__()
        self._say_once = cache(say)

    def emit(self, record: logging.LogRecord) -> None:
        self._say_once(f"Warning: {record.getMessage()}")
