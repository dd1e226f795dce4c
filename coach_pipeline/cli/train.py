"""`coach train`, `coach demo` and `coach control`."""

import shlex
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from coach_pipeline.cli.common import NOT_PASSED, json_option, model_option, set_option
from coach_pipeline.contract.commands import Action
from coach_runtime.console import Command, print_result, say, stop_on_signals
from coach_runtime.errors import SettingsError

if TYPE_CHECKING:
    from coach_pipeline.stages.project import Project
    from coach_pipeline.training.run_folder import Run


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@model_option
@set_option
@click.option("--resume", is_flag=True, help="Go on with DIR's last run, with its own parameters.")
@json_option
def train(
    folder: Path, model: str | None, assignments: Sequence[str], resume: bool, as_json: bool
) -> None:
    """Train and score a model, and promote it if it is good. The run shows in `coach ui`."""
    project, result, text = _train(folder, model, [*assignments, *["resume=true"] * resume])
    print_result(result, text, as_json)
    exit_if_refused(project, result)


def _train(
    folder: Path, model: str | None, assignments: Sequence[str]
) -> tuple["Project", dict[str, Any], str]:
    """Run the pipeline, and return its result as JSON and as text."""
    began = time.monotonic()
    project, overrides = prepare(folder, model, assignments)

    from coach_pipeline.cli.progress import display
    from coach_pipeline.defs.instance import open_instance
    from coach_pipeline.defs.launch import Launch
    from coach_pipeline.home.cleaning import keep_within_limit

    stop_on_signals()
    with open_instance(project.home) as instance, display() as show:
        run = Launch(project.home, instance, project.name, overrides).run(show)
    say(" ".join(keep_within_limit(project.home)))
    return project, *describe_result(project, run, began)


@click.command(cls=Command)
@click.argument("folder", metavar="[DIR]", type=Path, required=False)
@model_option
@set_option
@click.option("--station", is_flag=True, help="Then run a replayed camera and a simulated PLC.")
@json_option
def demo(
    folder: Path | None, model: str | None, assignments: Sequence[str], station: bool, as_json: bool
) -> None:
    """Train on DIR, or without it on a small synthetic dataset, and serve two verdicts."""
    from coach_pipeline.cli.overrides import parse_assignments
    from coach_pipeline.cli.served_demo import serve_parts
    from coach_pipeline.datasets.sudoku import write_sudoku
    from coach_pipeline.datasets.synthetic import write_synthetic_scratches
    from coach_pipeline.home.layout import Home
    from coach_pipeline.tasks.image_task import ImageTask

    if station:
        from coach_runtime.station.wiring import needing

        with needing("modbus"):  # Before the minutes that training takes.
            from coach_pipeline.cli.station_demo import run_station
    if folder is None:
        home = Home()
        say(home.create())
        recipe = home.recipe(model or parse_assignments(assignments).get("model"))
        demos: dict[str, tuple[str, Callable[[Path], None]]] = {
            "detection": ("synthetic-scratches", partial(write_synthetic_scratches, good=8)),
            "sequences": ("synthetic-sudoku", write_sudoku),
        }
        if recipe.task.name not in demos:
            raise SettingsError(f"{recipe.name} has no dataset of its own. Give one as DIR.")
        name, write = demos[recipe.task.name]
        folder = home.datasets / name
        if not folder.exists():
            write(folder)
        say(f"Using a synthetic dataset, {folder}. Its scores say nothing about real data.")
    project, result, text = _train(folder, model, assignments)
    if station and result["promoted"]:
        say(text)
        result["station"], text = run_station(project)
    elif result["promoted"] and isinstance(project.recipe.task, ImageTask):
        result["served"], verdicts = serve_parts(project)
        text += f"\n{verdicts}"
    print_result(result, text, as_json)
    exit_if_refused(project, result)


def exit_if_refused(project: "Project", result: dict[str, Any]) -> None:
    if project.settings.promote and not result["promoted"]:
        raise SystemExit(NOT_PASSED)


def prepare(
    folder: Path, model: str | None, assignments: Sequence[str]
) -> tuple["Project", dict[str, Any]]:
    """Find the quick mistakes, before Dagster is loaded."""
    from coach_pipeline.cli.overrides import check_overrides, parse_assignments
    from coach_pipeline.defs.fleet.services import reach_services
    from coach_pipeline.home.layout import Home
    from coach_pipeline.stages.project import Project

    given = parse_assignments([*assignments, *([f"model={model}"] if model else [])])
    home = Home()
    reach_services(home)
    say(home.create())
    name = home.link(folder)
    overrides = check_overrides(home, name, given)
    return Project(home, name, overrides), overrides


def describe_result(project: "Project", run: "Run", began: float) -> tuple[dict[str, Any], str]:
    from coach_pipeline.cli.tables import scores_text
    from coach_pipeline.defs.assets import PROMOTE_IS_OFF
    from coach_pipeline.home.gate import Decision
    from coach_pipeline.home.history import run_status
    from coach_pipeline.tasks.rates import rates_in
    from coach_runtime import files

    metrics = run.metrics()
    seconds = round(time.monotonic() - began, 1)
    status = reason = None
    reasons = [PROMOTE_IS_OFF]
    if project.settings.promote:
        status, reason = run_status(run)
        reasons = Decision.read(run.folder / files.GATE).faults
    result = {"run_dir": run.folder, "runner": run.job().runner, "seconds": seconds}
    result |= {"model": project.recipe.name, "task": project.recipe.task.name, "metrics": metrics}
    result |= {"promoted": status == "promoted", "reasons": reasons, "gate": reason}
    result |= rates_in(metrics)
    lines = [
        f"\nThe ONNX model on the validation split ({seconds:.0f} s): {scores_text(metrics)}\n",
        f"Model     {run.folder / files.ONNX}",
        f"Report    {run.folder / files.REPORT}",
        *([f"Gate      {status.capitalize()}. {reason}"] if status else []),
    ]
    model = project.name if status == "promoted" and project.name[0] != "-" else str(run.folder)
    lines.append(f"Next      coach ui, or coach predict {shlex.quote(model)} FILE...")
    return result, "\n".join(lines)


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
