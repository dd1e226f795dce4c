"""What the command line asks of Dagster."""

from collections.abc import Callable, Mapping
from typing import Any

import dagster as dg

from coach_pipeline.contract.errors import TrainingError
from coach_pipeline.contract.events import Event
from coach_pipeline.defs.assets import MODEL_ASSETS, promoted_model
from coach_pipeline.defs.instance import open_instance
from coach_pipeline.defs.metadata import version_metadata
from coach_pipeline.defs.resources import PodmanResource, settings_resource
from coach_pipeline.defs.runs import RUN_TAG, busy_datasets, reap
from coach_pipeline.home.layout import Home


def materialise(
    home: Home, name: str, overrides: Mapping[str, Any], watch: Callable[[Event], None]
) -> str:
    """Up to the promoted model, in this process. Returns the id of the run's folder."""

    class WatchedPodman(PodmanResource):
        def listeners(self, context: dg.AssetExecutionContext) -> list[Callable[[Event], None]]:
            return [*super().listeners(context), watch]

    with open_instance(home) as instance:
        result = dg.materialize(
            MODEL_ASSETS,
            partition_key=name,
            instance=instance,
            resources={"settings": settings_resource, "podman": WatchedPodman()},
            run_config={
                "resources": {"settings": {"config": overrides}},
                "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
            },
            raise_on_error=False,
        )
        stored = instance.get_run_by_id(result.run_id)
    if result.success and stored:
        return stored.tags[RUN_TAG]
    for event in result.get_step_failure_events():
        failure = event.step_failure_data
        if failure.user_failure_data:
            raise TrainingError(f"{event.step_key} failed: {failure.user_failure_data.description}")
        if failure.error and failure.error.cls_name != "DagsterExecutionInterruptedError":
            raise TrainingError(
                f"{event.step_key} failed: {(failure.error.cause or failure.error).to_string()}"
            )
    raise TrainingError("The run was stopped. The same command goes on from its last checkpoint.")


def report_switch(home: Home, name: str, version: int, message: str) -> None:
    """So that the UI shows what is current after a promotion or a rollback by hand."""
    with open_instance(home) as instance:
        instance.report_runless_asset_event(
            dg.AssetMaterialization(
                promoted_model.key,
                partition=name,
                metadata={"decision": message, **version_metadata(home.registry(name), version)},
            )
        )


def datasets_at_work(home: Home) -> set[str]:
    if not home.datasets.is_dir():
        return set()
    with open_instance(home) as instance:
        reap(instance, home)
        return busy_datasets(instance)
