"""Puts the definitions together."""

from collections.abc import Sequence
from typing import Any

import dagster as dg

from coach_pipeline.defs.assets import STAGES, promoted_model
from coach_pipeline.defs.fleet.services import is_fleet
from coach_pipeline.defs.jobs import control_job, stage_jobs
from coach_pipeline.defs.line_assets import LINE_STAGES
from coach_pipeline.defs.line_sensor import line_sensor
from coach_pipeline.defs.names import Names
from coach_pipeline.defs.resources import PodmanResource, settings_resource
from coach_pipeline.defs.schedules import retraining_schedule
from coach_pipeline.defs.sensors import build_sensors
from coach_pipeline.defs.stage import chain


def assemble(names: Names, upstream: Sequence[Any] = ()) -> dg.Definitions:
    assets, executor = chain(STAGES, names, upstream), _executor()
    of_the_line = chain(LINE_STAGES, names, [names.key(promoted_model.name)])
    job, watching = stage_jobs(names, assets, of_the_line, executor)
    return dg.Definitions(
        assets=[*assets, *of_the_line],
        jobs=[job, watching, control_job(names)],
        schedules=[retraining_schedule(names, job)],
        sensors=[*build_sensors(names, job), line_sensor(names, watching)],
        resources={names.of("settings"): settings_resource, names.of("podman"): PodmanResource()},
        executor=None if names.prefix else executor,  # Another project has a default of its own.
    )


def _executor() -> dg.ExecutorDefinition:
    if not is_fleet():
        # The container already isolates training, and a process per step costs seconds each.
        return dg.in_process_executor
    from coach_pipeline.defs.fleet.executor import fleet_executor

    return fleet_executor
