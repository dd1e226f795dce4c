"""coach's Dagster code location."""

import dagster as dg

from coach_pipeline.defs.assets import ASSETS
from coach_pipeline.defs.jobs import control_training, train_and_promote
from coach_pipeline.defs.resources import PodmanResource, settings_resource
from coach_pipeline.defs.schedules import retraining_schedule
from coach_pipeline.defs.sensors import dataset_folders, housekeeping

defs = dg.Definitions(
    assets=ASSETS,
    jobs=[train_and_promote, control_training],
    schedules=[retraining_schedule()],
    sensors=[dataset_folders, housekeeping],
    resources={"settings": settings_resource, "podman": PodmanResource()},
    # The container already isolates training, and a process per step costs seconds each.
    executor=dg.in_process_executor,
)
