"""Keeps the partitions in step with the folders."""

import dagster as dg

from coach_pipeline.defs.partitions import PARTITIONS_NAME, datasets
from coach_pipeline.home.layout import Home


@dg.sensor(minimum_interval_seconds=15, default_status=dg.DefaultSensorStatus.RUNNING)
def dataset_folders(context: dg.SensorEvaluationContext) -> dg.SensorResult:
    """Adds a partition for each new folder in datasets/. It starts no runs."""
    known = set(context.instance.get_dynamic_partitions(PARTITIONS_NAME))
    if new := [name for name in Home().dataset_names() if name not in known]:
        return dg.SensorResult(dynamic_partitions_requests=[datasets.build_add_request(new)])
    return dg.SensorResult(skip_reason="No new folder in datasets/.")
