"""The whole pipeline as one job, the line's as another, and live control from the UI."""

from collections.abc import Sequence
from typing import Any, get_args

import dagster as dg

from coach_pipeline.contract.commands import Action
from coach_pipeline.defs.names import Names
from coach_pipeline.home.layout import Home
from coach_pipeline.training.control import QUEUED, send
from coach_runtime.errors import CoachError

_FORM = {
    "run": dg.Field(str, description="A dataset's name for its last run, or a run's id or folder."),
    "action": dg.Field(dg.Enum("Action", [dg.EnumValue(action) for action in get_args(Action)])),
    "values": dg.Field(
        dg.Permissive(),  # type: ignore[no-untyped-call]
        description="For `set`: live parameters, such as `learning_rate: 0.00003`.",
    ),
}


def stage_jobs(
    names: Names,
    training: Sequence[dg.AssetsDefinition],
    of_the_line: Sequence[dg.AssetsDefinition],
    executor: dg.ExecutorDefinition,
) -> tuple[Any, Any]:
    def job(name: str, assets: Sequence[dg.AssetsDefinition], description: str) -> Any:
        return dg.define_asset_job(
            names.of(name), assets, description=description, executor_def=executor
        )

    trains = "Trains and scores a model on one dataset, and promotes it if it is good."
    reviews = "Plots a server's reject rate and drift, and chooses images to label."
    return job("train_and_promote", training, trains), job("review_the_line", of_the_line, reviews)


def control_job(names: Names) -> dg.JobDefinition:
    @dg.op(name=names.of("command"), config_schema=_FORM)
    def command(context: dg.OpExecutionContext) -> None:
        form = context.op_config
        try:
            answer = send(Home().find_run(form["run"]), form["action"], form["values"], wait=60)
        except CoachError as error:
            raise dg.Failure(str(error)) from None
        context.log.info(answer.message if answer else QUEUED)

    # Never on a worker, where it could wait behind the very training that it is to stop.
    @dg.job(name=names.of("control_training"), executor_def=dg.in_process_executor)
    def control_training() -> None:
        """Pause, resume, stop, checkpoint or recapture a run as it trains, or set a parameter."""
        command()

    return control_training
