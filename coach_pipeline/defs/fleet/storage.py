"""dagster-postgres's storage, on connections that stay open. A home's dagster.yaml names this.

Dagster's own connects anew for every query, which was half of all that a run cost.
"""

from functools import cache
from typing import Any

import dagster as dg
import sqlalchemy
from dagster_postgres import DagsterPostgresStorage, PostgresRunStorage
from dagster_postgres.utils import pg_url_from_config

from coach_pipeline.home.layout import Home
from coach_runtime.errors import SetupError


@cache
def _engine(url: str) -> sqlalchemy.Engine:
    """Keep one idle connection. It is tested before use, so a restart does no harm."""
    return sqlalchemy.create_engine(
        url, isolation_level="AUTOCOMMIT", pool_size=1, max_overflow=-1, pool_pre_ping=True
    )


class PooledStorage(DagsterPostgresStorage):
    @classmethod
    def from_config_value(cls, inst_data: Any, config_value: Any) -> "PooledStorage":
        url = pg_url_from_config(config_value)
        engine = _engine(url)
        is_new = not sqlalchemy.inspect(engine).has_table("job_ticks")  # The last to be made.
        storage = cls(url, should_autocreate_tables=is_new, inst_data=inst_data)
        for part in (storage._run_storage, storage._event_log_storage, storage._schedule_storage):
            part._engine = engine  # noqa: SLF001 (dagster-postgres has no setting for it)
        return storage


def require_postgres(instance: dg.DagsterInstance, home: Home) -> None:
    if not isinstance(instance.run_storage, PostgresRunStorage):
        raise SetupError(
            "Workers cannot reach this Dagster instance, as it is not on PostgreSQL. Set "
            f"DAGSTER_HOME to {home.fleet}."
        )
