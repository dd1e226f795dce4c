"""`coach control`."""

from collections.abc import Sequence
from typing import get_args

import click

from coach_pipeline.cli.common import json_option
from coach_pipeline.contract.commands import Action
from coach_runtime.console import Command, print_result


@click.command(cls=Command)
@click.argument("run")
@click.argument("action", type=click.Choice(get_args(Action)))
@click.argument("assignments", metavar="[KEY=VALUE]...", nargs=-1)
@click.option(
    "--wait",
    type=click.FloatRange(min=0),
    default=30,
    show_default=True,
    help="Seconds to wait for the answer. After that, the command stays queued.",
)
@json_option
def control(
    run: str, action: Action, assignments: Sequence[str], wait: float, as_json: bool
) -> None:
    """Steer a run while it trains. RUN is its folder or id, or its dataset's name."""
    from coach_pipeline.home.layout import Home
    from coach_pipeline.training.control import QUEUED, send

    if (action == "set") != bool(assignments) or not all("=" in a for a in assignments):
        raise click.UsageError("Give KEY=VALUE pairs to `set`, and to no other action.")
    values = dict(assignment.split("=", 1) for assignment in assignments)
    answer = send(Home().find_run(run), action, values, wait)
    message = answer.message if answer else QUEUED
    fields = {"ok": True, "step": answer.step if answer else None, "message": message}
    print_result(fields, message, as_json)
