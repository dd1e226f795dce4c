"""The jobs, and the definitions that hold them with the assets, sensors and resources."""

from collections.abc import Sequence
from typing import Any, get_args

import dagster as dg

from coach_pipeline.contract.commands import Action
from coach_pipeline.defs.assets import STAGES, promoted_model
from coach_pipeline.defs.fleet.services import is_fleet
from coach_pipeline.defs.line import LINE_STAGES, inspection_log, line_sensor, shadow
from coach_pipeline.defs.partitions import Names
from coach_pipeline.defs.resources import PodmanResource, settings_resource
from coach_pipeline.defs.runs import LINE_JOB
from coach_pipeline.defs.sensors import build_sensors, retraining_schedule
from coach_pipeline.defs.shifts import shift_definitions
from coach_pipeline.defs.stage import chain
from coach_pipeline.defs.status import status_definitions
from coach_pipeline.home.layout import Home
from coach_pipeline.training.control import QUEUED, send
from coach_pipeline.training.runners import Runner
from coach_runtime.errors import CoachError

_FORM = {
    "run": dg.Field(str, description="A dataset's name for its last run, or a run's id or folder."),
    "action": dg.Field(dg.Enum("Action", [dg.EnumValue(action) for action in get_args(Action)])),
    "values": dg.Field(
        dg.Permissive(),  # type: ignore[no-untyped-call]
        description="For `set`: live parameters, such as `learning_rate: 0.00003`.",
    ),
}


def assemble(
    names: Names, upstream: Sequence[Any] = (), podman: Runner | None = None
) -> dg.Definitions:
    executor = _executor()
    assets = chain(STAGES, names, upstream)
    training = dg.define_asset_job(
        names.of("train_and_promote"),
        assets,
        description="Trains and scores a model on one dataset, and promotes it if it is good.",
        executor_def=executor,
    )
    line_assets = chain(LINE_STAGES, names, [names.key(promoted_model.name)])
    log = names.key(inspection_log.name)
    line_assets += chain([shadow], names, [log])
    review = dg.define_asset_job(
        names.of(LINE_JOB),
        line_assets,
        description="Plots a server's reject rate and drift, and chooses images to label.",
        executor_def=executor,
    )
    own = dg.Definitions(
        assets=[*assets, *line_assets],
        jobs=[training, review, _control_job(names)],
        schedules=[retraining_schedule(names, training)],
        sensors=[*build_sensors(names, training), line_sensor(names, review)],
        resources={
            names.of("settings"): settings_resource(),
            names.of("podman"): podman or PodmanResource(),
        },
        executor=None if names.prefix else executor,  # Another project has a default of its own.
    )
    return dg.Definitions.merge(own, shift_definitions(names), status_definitions(names))


def _executor() -> dg.ExecutorDefinition:
    if not is_fleet():
        # The container already isolates training, and a process per step costs seconds each.
        return dg.in_process_executor
    from coach_pipeline.defs.fleet.executor import fleet_executor

    return fleet_executor


def _control_job(names: Names) -> dg.JobDefinition:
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
