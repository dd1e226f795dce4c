"""Only for the `dagster.yaml` of fleets that name `coach_pipeline.fleet.storage`."""
