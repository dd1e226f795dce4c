"""`coach train` and `coach demo`."""

import json
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from coach_pipeline.cli.common import (
    Command,
    json_option,
    model_option,
    print_json,
    say,
    stop_on_signals,
)
from coach_pipeline.contract.errors import SettingsError

set_option = click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="A parameter or setting, such as num_epochs=5, device=cuda or 'prompts.RBC=red cell'.",
)


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@model_option
@set_option
@click.option("--resume", is_flag=True, help="Go on with DIR's last run, with its own parameters.")
@json_option
def train(
    folder: Path, model: str | None, assignments: Sequence[str], resume: bool, as_json: bool
) -> None:
    """Train, export and score a model. The run shows in `coach ui`."""
    _train(folder, model, [*assignments, *(["resume=true"] if resume else [])], as_json)


@click.command(cls=Command)
@click.argument("folder", metavar="[DIR]", type=Path, required=False)
@model_option
@set_option
@json_option
def demo(folder: Path | None, model: str | None, assignments: Sequence[str], as_json: bool) -> None:
    """Train on DIR, or without it on a small synthetic dataset."""
    from coach_pipeline.cli.overrides import parse_assignments
    from coach_pipeline.home.layout import Home
    from coach_pipeline.models.extras import HasDemo

    if folder is None:
        home = Home()
        say(home.create())
        recipe = home.recipe(model or parse_assignments(assignments).get("model"))
        if not isinstance(recipe, HasDemo):
            raise SettingsError(f"{recipe.name} has no dataset of its own. Give one as DIR.")
        folder = home.datasets / recipe.demo_name
        if not folder.exists():
            recipe.write_demo(folder)
        say(f"Using a synthetic dataset, {folder}. Its scores say nothing about real data.")
    _train(folder, model, assignments, as_json)


def _train(folder: Path, model: str | None, assignments: Sequence[str], as_json: bool) -> None:
    began = time.monotonic()
    from coach_pipeline.cli.overrides import check_overrides, parse_assignments
    from coach_pipeline.cli.progress import display
    from coach_pipeline.contract import job as files
    from coach_pipeline.home.layout import Home
    from coach_pipeline.home.project import Project

    given = parse_assignments([*assignments, *([f"model={model}"] if model else [])])
    home = Home()
    say(home.create())
    name = home.link(folder)
    overrides = check_overrides(home, name, given)

    from coach_pipeline.defs.launch import materialise

    stop_on_signals()
    with display() as show:
        run_id = materialise(home, name, overrides, show)
    run = Project(home, name, overrides).find_run(run_id)
    metrics = json.loads((run.folder / files.METRICS).read_bytes())
    del metrics["format_version"], metrics["split"]
    seconds = round(time.monotonic() - began, 1)
    if as_json:
        print_json(
            {
                "run_dir": run.folder,
                "runner": run.job().runner,
                "seconds": seconds,
                "metrics": metrics,
            }
        )
    else:
        _print_result(run.folder, metrics, seconds)


def _print_result(run_dir: Path, metrics: dict[str, Any], seconds: float) -> None:
    import pandas as pd

    from coach_pipeline.contract import job as files
    from coach_pipeline.contract.summary import show

    overall = [
        f"{name} {show(value)}" for name, value in metrics.items() if not isinstance(value, list)
    ]
    click.echo(
        f"\nThe ONNX model on the validation split: {', '.join(overall)} ({seconds:.0f} s)\n"
    )
    for rows in metrics.values():
        if isinstance(rows, list) and rows:
            click.echo(pd.DataFrame(rows, dtype=object).map(show).to_string(index=False) + "\n")
    click.echo(f"Model     {run_dir / files.ONNX}")
    click.echo(f"Report    {run_dir / files.REPORT}")
    click.echo(f"Next      coach ui, or coach predict {shlex.quote(str(run_dir))} FILE...")
