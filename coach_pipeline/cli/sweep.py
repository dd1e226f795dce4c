"""`coach sweep`."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coach_pipeline.cli.common import json_option, model_option, set_option
from coach_runtime.console import Command, print_result, say, stop_on_signals
from coach_runtime.errors import SettingsError

if TYPE_CHECKING:
    from coach_pipeline.stages.sweeps import Trial


@click.command(cls=Command)
@click.argument("folder", metavar="DATASET", type=Path)
@click.option(
    "--range",
    "texts",
    metavar="KEY=VALUES",
    multiple=True,
    help="Such as learning_rate=1e-4..1e-2:log, num_epochs=5..20 or schedule=cosine,linear. "
    "Default: learning_rate and weight_decay, around their present values.",
)
@click.option("--trials", "count", type=click.IntRange(1, 1000), default=12, show_default=True)
@click.option(
    "--jobs", type=click.IntRange(1, 64), help="Trials at once. Default: the fleet's GPU slots."
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Seeds the search.")
@model_option
@set_option
@json_option
def sweep(
    folder: Path,
    texts: Sequence[str],
    count: int,
    jobs: int | None,
    seed: int,
    model: str | None,
    assignments: Sequence[str],
    as_json: bool,
) -> None:
    """Search for good parameters, and send the best model to the gate.

    DATASET is a folder, or the name of one in the home.
    """
    began = time.monotonic()
    from coach_pipeline.cli.progress import display
    from coach_pipeline.cli.tables import table
    from coach_pipeline.cli.train import describe_result, exit_if_refused, prepare
    from coach_pipeline.contract.params import Params
    from coach_pipeline.home.layout import Home
    from coach_pipeline.stages.sweeps import Search, default_ranges, parse_ranges

    if not folder.exists() and str(folder) in Home().dataset_names():
        folder = Home().source(str(folder))
    project, overrides = prepare(folder, model, assignments)
    params = project.params()
    if not isinstance(params, Params):
        raise SettingsError(f"{project.recipe.name} has no loop to tune. Use `coach train`.")
    ranges = parse_ranges(texts, type(params)) or default_ranges(params)
    at_once = _at_once(jobs)

    from coach_pipeline.defs.instance import open_instance
    from coach_pipeline.defs.launch import Launch, Trials

    stop_on_signals()
    with open_instance(project.home) as instance:
        trials = Trials(Launch(project.home, instance, project.name, overrides))
        say(f"Sweep {trials.id}: up to {count} trials of {', '.join(ranges)}, {at_once} at a time.")
        search = Search(ranges, params, seed, trials.train, _tell)
        winner = search.run(count, at_once)
        say(f"Trial {winner.number} is the best.")
        with display() as show:
            run = trials.send_to_the_gate(winner, show)

    result, text = describe_result(project, run, began)
    rows = [_row(trial) for trial in search.trials]
    result |= {"sweep": trials.id, "best": _row(winner), "trials": rows}
    shown = [
        {key: row[key] for key in ("trial", "state", "score", "epochs")} | _short(row["params"])
        for row in rows
    ]
    keep = "".join(f"\n  {name}: {json.dumps(value)}" for name, value in winner.params.items())
    lines = f"{table(shown, '')}\n{text}\n\nTo keep these, put in coach.yaml:\nparams:{keep}"
    print_result(result, lines, as_json)
    exit_if_refused(project, result)


def _at_once(jobs: int | None) -> int:
    from coach_pipeline.defs.fleet.services import GPU, Services, is_fleet

    if not is_fleet():
        if jobs not in (None, 1):
            raise SettingsError("--jobs needs a fleet. Leave it out, or start `coach fleet`.")
        return 1
    from coach_pipeline.defs.fleet.worker import count_slots

    return jobs or count_slots(Services.from_environment())[GPU] or 1


def _tell(trial: "Trial") -> None:
    if trial.state == "running":
        values = ", ".join(f"{name}={value}" for name, value in _short(trial.params).items())
        say(f"Trial {trial.number}: {values}")
    elif trial.error:
        say(f"Trial {trial.number} failed: {trial.error.splitlines()[0]}")
    else:
        say(f"Trial {trial.number} {trial.state} at epoch {trial.epochs}: {trial.score or 0:.3f}")


def _row(trial: "Trial") -> dict[str, Any]:
    fields = ("state", "score", "epochs", "seconds", "params", "error")
    described = {name: getattr(trial, name) for name in fields}
    return {"trial": trial.number, **described, "run_dir": trial.run and trial.run.folder}


def _short(params: dict[str, Any]) -> dict[str, str]:
    return {name: f"{v:.3g}" if isinstance(v, float) else str(v) for name, v in params.items()}
