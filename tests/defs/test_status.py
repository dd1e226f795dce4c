import dagster as dg
from dagster._core.test_utils import create_run_for_test

from coach_pipeline.defs import runs, status
from coach_pipeline.defs.partitions import PLAIN


def test_a_dataset_stops_failing_once_its_failed_run_is_deleted(parts):
    (sensor,) = status.status_definitions(PLAIN).sensors
    with dg.DagsterInstance.ephemeral() as instance:
        context = dg.build_sensor_context(instance)

        def tick():
            result = sensor(context)
            context.update_cursor(result.cursor)
            return [shown.metadata["parts"].value for shown in result.asset_events]

        assert tick() == ["NO MODEL: None has been promoted."]
        tags = {runs.PARTITION_TAG: "parts", runs.TRAINING_TAG: "parts"}
        failed = create_run_for_test(instance, status=dg.DagsterRunStatus.FAILURE, tags=tags)
        assert tick()[0].startswith(f"FAILING: Run {failed.run_id[:8]} has failed.")
        assert tick() == []
        instance.delete_run(failed.run_id)
        assert tick() == ["NO MODEL: None has been promoted."]
