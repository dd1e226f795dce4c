"""Retraining by the clock."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import dagster as dg
from dagster._utils.schedules import is_valid_cron_string

from coach_pipeline.defs import runs
from coach_pipeline.defs.names import Names
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import FILE_NAME, HomeSettings
from coach_pipeline.triggers.watch import decide_all
from coach_runtime.errors import CoachError, SettingsError

_NIGHTLY = "0 2 * * *"
_DESCRIPTION = (
    "Retrains each dataset whose data, settings, base weights or trainer have changed, or every "
    "one with `retrain: true`. Set `cron` and `timezone` in the home's coach.yaml, then Reload."
)


def check_schedule(home: Home) -> HomeSettings:
    settings = home.settings()
    if settings.cron and not is_valid_cron_string(settings.cron):
        raise SettingsError(
            f"{home.folder / FILE_NAME}: Bad setting cron={settings.cron!r:.80}: give the minute, "
            f"hour, day, month and weekday, such as {_NIGHTLY!r}."
        )
    return settings


def retraining_schedule(names: Names, job: Any) -> dg.ScheduleDefinition:
    """Build the schedule. A mistake in coach.yaml leaves it off, and the rest in place."""
    description = _DESCRIPTION
    try:
        settings = check_schedule(Home())
    except CoachError as error:
        settings = HomeSettings()
        description += f" It is off, because of: {error}"
    status = dg.DefaultScheduleStatus
    return dg.ScheduleDefinition(
        name=names.of("retraining"),
        job=job,
        cron_schedule=settings.cron or _NIGHTLY,
        execution_timezone=settings.timezone,
        default_status=status.RUNNING if settings.cron else status.STOPPED,
        description=description,
        execution_fn=lambda context: _tick(context, names),
    )


def _tick(
    context: dg.ScheduleEvaluationContext, names: Names
) -> Iterator[dg.RunRequest | dg.SkipReason]:
    instance = context.instance
    busy = runs.busy_datasets(instance)
    try:
        decisions = decide_all(Home(), busy, partial(runs.was_requested, instance))
    except CoachError as error:
        yield dg.SkipReason(str(error))
        return
    started_meanwhile = runs.busy_datasets(instance) - busy
    requests = []
    skipped = defaultdict(list)
    for name, (is_due, reason) in decisions.items():
        if name in started_meanwhile:
            continue
        if is_due:
            instance.add_dynamic_partitions(names.partitions_name, [name])
            requests.append(dg.RunRequest(name, partition_key=name, tags={runs.REASON_TAG: reason}))
        else:
            skipped[reason].append(name)
    reasons = " ".join(f"Skipped {', '.join(some)}: {why}." for why, some in skipped.items())
    if not requests:
        yield dg.SkipReason(reasons or "There are no datasets.")
    elif reasons:
        context.log.info(reasons)
    yield from requests
