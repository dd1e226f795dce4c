"""Follows the servers' logs."""

import json
import time
from typing import Any

import dagster as dg

from coach_pipeline.defs import runs
from coach_pipeline.defs.line_assets import LINE_STAGES
from coach_pipeline.defs.names import Names
from coach_pipeline.home.layout import Home
from coach_pipeline.labelling.marks import MarkReview, adopt_marks
from coach_pipeline.triggers import line
from coach_runtime.errors import CoachError
from coach_runtime.station.log_history import count_parts
from coach_runtime.station.marks import Marks

_REFRESH_SECONDS, _RETRY_SECONDS = 3600, 300


def line_sensor(names: Names, job: Any) -> dg.SensorDefinition:
    return dg.SensorDefinition(
        names.of("inspection_logs"),
        evaluation_fn=lambda context: _tick(context, names),
        job=job,
        minimum_interval_seconds=15,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Plots each server's log every hour, and at once on drift. Drift, or a verdict "
        "that is marked as wrong, also brings a review batch.",
    )


def _tick(context: dg.SensorEvaluationContext, names: Names) -> dg.SensorResult:
    home = Home()
    seen = json.loads(context.cursor or "{}")
    known = context.instance.get_dynamic_partitions(names.partitions_name)
    idle = set(known) - runs.busy_datasets(context.instance)
    requests: list[dg.RunRequest] = []
    news = []
    for name in (name for name in home.dataset_names() if home.inspections(name).is_dir()):
        try:
            if name in idle:
                requests += _requests(home, name, seen, names)
            adopt_marks(home, name)
            if count := len(MarkReview(home, name).waiting()):
                news.append(f"{count} mark(s) of {name} wait: see `coach labels marks`.")
        except (CoachError, OSError) as error:
            news.append(str(error))
    reason = None if requests else " ".join(news) or "Nothing new."
    return dg.SensorResult(requests, reason, json.dumps(seen))


def _requests(home: Home, name: str, seen: dict[str, Any], names: Names) -> list[dg.RunRequest]:
    """Ask for a run if the log differs from `seen`, its state at the last run, and update that."""
    log = home.inspections(name)
    before = seen.get(name, {"parts": 0, "marks": 0, "time": 0})
    waited = time.time() - before["time"]
    alarms = line.alarm_changes(home, name, line.latest_drift(log))
    now: dict[str, Any] = {
        "parts": count_parts(log),
        "marks": len(Marks(log).all()),
        "alarm": alarms.begun[-1]["time"] if alarms.begun else None,
        "time": time.time(),
    }
    # If the run for this alarm failed, it has still not been told.
    is_due = now["alarm"] != before.get("alarm") or waited > _RETRY_SECONDS
    if alarms.begun and is_due:
        reason, stages = "the images have drifted", LINE_STAGES
    elif now["marks"] > before["marks"] and (not before["marks"] or waited > _RETRY_SECONDS):
        reason, stages = "a verdict was marked as wrong", LINE_STAGES
    elif now["parts"] != before["parts"] and (alarms.has_ended or waited > _REFRESH_SECONDS):
        reason, stages = "there are new parts", LINE_STAGES[:-1]
    else:
        return []
    seen[name] = now
    keys = [names.key(stage.name) for stage in stages]
    return [dg.RunRequest(partition_key=name, asset_selection=keys, tags={runs.REASON_TAG: reason})]
