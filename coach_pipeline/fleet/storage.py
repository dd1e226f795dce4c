"""The name that a fleet's dagster.yaml may have for its storage."""

from coach_pipeline.defs.fleet.storage import PooledStorage

__all__ = ["PooledStorage"]
