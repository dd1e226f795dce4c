"""coach's Dagster code location."""

import dagster as dg

from coach_pipeline.defs.assets import ASSETS
from coach_pipeline.defs.jobs import control_training
from coach_pipeline.defs.resources import PodmanResource, settings_resource
from coach_pipeline.defs.sensors import dataset_folders

defs = dg.Definitions(
    assets=ASSETS,
    jobs=[control_training],
    sensors=[dataset_folders],
    resources={"settings": settings_resource, "podman": PodmanResource()},
    # The container already isolates training, and a process per step costs seconds each.
    executor=dg.in_process_executor,
)
