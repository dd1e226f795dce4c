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
from coach_pipeline.triggers.retraining import decide_all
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
    """A mistake in coach.yaml leaves it off, and everything else in place."""
    try:
        settings, description = check_schedule(Home()), _DESCRIPTION
    except CoachError as error:
        settings, description = HomeSettings(), f"{_DESCRIPTION} It is off, because of: {error}"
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
    instance, requests, skipped = context.instance, [], defaultdict(list)
    busy, was_requested = runs.busy_datasets(instance), partial(runs.was_requested, instance)
    try:
        decisions = list(decide_all(Home(), busy, was_requested))
    except CoachError as error:
        yield dg.SkipReason(str(error))
        return
    started_meanwhile = runs.busy_datasets(instance) - busy
    for decision in (d for d in decisions if d.name not in started_meanwhile):
        if decision.runs:
            instance.add_dynamic_partitions(names.partitions_name, [decision.name])
            tags = {runs.REASON_TAG: decision.reason}
            requests.append(dg.RunRequest(decision.name, partition_key=decision.name, tags=tags))
        else:
            skipped[decision.reason].append(decision.name)
    reasons = " ".join(f"Skipped {', '.join(some)}: {why}." for why, some in skipped.items())
    if not requests:
        yield dg.SkipReason(reasons or "There are no datasets.")
    elif reasons:
        context.log.info(reasons)
    yield from requests
