"""One partition for each folder in the home's datasets/."""

from typing import Any

import dagster as dg

from coach_pipeline.home.layout import Home


class DatasetPartitions(dg.DynamicPartitionsDefinition):
    def validate_partition_key(self, partition_key: str, context: Any) -> None:
        """Lets `dagster asset materialize` take a folder that nothing has registered yet."""
        store = context.dynamic_partitions_store
        # A sensor's tick comes here too, with a store that cannot be written to.
        if isinstance(store, dg.DagsterInstance) and partition_key in Home().dataset_names():
            store.add_dynamic_partitions(PARTITIONS_NAME, [partition_key])
        super().validate_partition_key(partition_key, context)


PARTITIONS_NAME = "datasets"
datasets = DatasetPartitions(name=PARTITIONS_NAME)
