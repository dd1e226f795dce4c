"""The asset `status`, which shows every dataset's state in one place, and its sensor."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import dagster as dg
from pydantic import BaseModel

from coach_pipeline.defs import runs
from coach_pipeline.defs.metadata import table
from coach_pipeline.defs.partitions import Names
from coach_pipeline.home.layout import Home
from coach_pipeline.triggers.status import STATES, DatasetStatus, status_of
from coach_pipeline.triggers.watch import watched_names
from coach_runtime.storage import json_sha256

_SENSOR_SECONDS = 15
_OVERLAP = timedelta(minutes=1)  # Between ticks, as a fleet's clocks may differ.
_ROWS = 40  # With more datasets, the others share a table.
_ALWAYS_SHOWN = ("failing", "drifting", "refused", "live")


def status_definitions(names: Names) -> dg.Definitions:
    # It has no op, so that it never waits in the queue, and "Materialize all" leaves it out.
    status = dg.AssetSpec(
        names.key("status"),
        description="Which datasets are failing, drifting, refused or live, the worst first.",
        group_name="coach",
    )
    sensor = dg.SensorDefinition(
        names.of("status_changes"),
        evaluation_fn=lambda context: _report_changes(context, status.key),
        minimum_interval_seconds=_SENSOR_SECONDS,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Keeps the asset `status` up to date.",
    )
    return dg.Definitions(assets=[status], sensors=[sensor])


class _Cursor(BaseModel):
    time: datetime | None = None
    passing: set[str] = set()  # The datasets whose last runs had not failed by then.
    shown: str = ""  # A hash of the last statuses.


def _report_changes(context: dg.SensorEvaluationContext, key: dg.AssetKey) -> dg.SensorResult:
    home = Home()
    instance = context.instance
    before = _Cursor.model_validate_json(context.cursor or "{}")
    now = _Cursor(time=datetime.now(UTC))
    changed = runs.datasets_with_news(instance, before.time - _OVERLAP) if before.time else set()
    # A failure is looked up at every tick, as deleting its run leaves no news.
    still_passing = before.passing - changed
    failures = {
        name: None if name in still_passing else runs.last_failure(instance, name)
        for name in watched_names(home)
    }
    now.passing = {name for name, why in failures.items() if not why}

    training = runs.busy_datasets(instance)
    statuses = [status_of(home, name, why, name in training) for name, why in failures.items()]
    statuses.sort(key=lambda one: one.rank)
    now.shown = json_sha256([[one.name, str(one)] for one in statuses])
    if now.shown == before.shown:
        return dg.SensorResult(skip_reason="Nothing has changed.", cursor=now.model_dump_json())
    event = dg.AssetMaterialization(key, metadata=_metadata(statuses))
    return dg.SensorResult(asset_events=[event], cursor=now.model_dump_json())


def _metadata(statuses: Sequence[DatasetStatus]) -> dict[str, Any]:
    """List the datasets in each state, and then say why each is in it."""
    shown: dict[str, Any] = {}
    for state in STATES:
        names = [one.name for one in statuses if state in one.sentences]
        if names or state in _ALWAYS_SHOWN:
            # No dataset's name has brackets, so this key is free.
            shown[f"{state} [{len(names):,}]"] = ", ".join(names) or "none"
    shown |= {one.name: str(one) for one in statuses[:_ROWS]}
    if others := statuses[_ROWS:]:
        shown["[others]"] = table([{"dataset": one.name, "state": str(one)} for one in others])
    return shown
