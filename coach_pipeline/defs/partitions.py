"""What the definitions are called, alone or under a key prefix in another project."""

import re
from dataclasses import dataclass
from typing import Any

import dagster as dg

from coach_pipeline.home.layout import Home
from coach_runtime.errors import SettingsError


class DatasetPartitions(dg.DynamicPartitionsDefinition):
    """One partition for each folder in the home's datasets/."""

    def validate_partition_key(self, partition_key: str, context: Any) -> None:
        """Let `dagster asset materialize` take a folder that nothing has registered yet."""
        store = context.dynamic_partitions_store
        # A sensor's tick comes here too, with a store that cannot be written to.
        if isinstance(store, dg.DagsterInstance) and partition_key in Home().dataset_names():
            store.add_dynamic_partitions(str(self.name), [partition_key])
        super().validate_partition_key(partition_key, context)


@dataclass(frozen=True)
class Names:
    prefix: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not all(re.fullmatch(r"[A-Za-z]\w*", part, re.ASCII) for part in self.prefix):
            raise SettingsError(
                f"Bad key prefix {list(self.prefix)}. In each part, use letters, digits and `_`, "
                "and start with a letter."
            )

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, asset])

    def of(self, name: str) -> str:
        """Return the name of a job, sensor, schedule or resource."""
        return "_".join([*self.prefix, name])

    @property
    def partitions_name(self) -> str:
        return self.of("datasets")

    @property
    def partitions(self) -> DatasetPartitions:
        return DatasetPartitions(name=self.partitions_name)


PLAIN = Names()
