"""The sensors and the schedule, which train datasets and keep the home in order."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import dagster as dg
from dagster._utils.schedules import is_valid_cron_string

from coach_pipeline.defs import runs
from coach_pipeline.defs.partitions import Names
from coach_pipeline.home.cleaning import keep_within_limit, remove_containers
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import FILE_NAME, HomeSettings, merge_settings
from coach_pipeline.home.webhook import send_waiting
from coach_pipeline.triggers.watch import Watcher, decide_all, trains_itself, watched_names
from coach_runtime.errors import CoachError, SettingsError
from coach_runtime.storage import json_sha256, write_text

_MAX_RUNS_IN_A_TICK = 20
_SIZE_SECONDS = 300
_RUNNING = dg.DefaultSensorStatus.RUNNING
_NEW, _CHANGED = "the dataset is new", "the data changed"
_NIGHTLY = "0 2 * * *"
_DESCRIPTION = (
    "Retrains each dataset whose data, settings, base weights or trainer have changed, or every "
    "one with `retrain: true`. Set `cron` and `timezone` in the home's coach.yaml, then Reload."
)


def build_sensors(names: Names, job: Any) -> list[dg.SensorDefinition]:
    return [
        dg.SensorDefinition(
            names.of("dataset_folders"),
            evaluation_fn=lambda context: _request_runs(context, names),
            job=job,
            minimum_interval_seconds=5,
            default_status=_RUNNING,
            description="Trains each new or changed folder or zip file in datasets/, once it has "
            "settled.",
        ),
        dg.SensorDefinition(
            names.of("housekeeping"),
            evaluation_fn=_keep_house,
            minimum_interval_seconds=10,
            default_status=_RUNNING,
            description="Ends runs whose process has died, removes their containers, sends the "
            "webhook's unsent events and keeps to max_gb. A tick fails for each new mistake in "
            "coach.yaml or a dataset's name, and later ticks go on naming it.",
        ),
    ]


def _request_runs(context: dg.SensorEvaluationContext, names: Names) -> dg.SensorResult:
    instance = context.instance
    home = Home()
    home.create()
    watched = watched_names(home)
    known = set(instance.get_dynamic_partitions(names.partitions_name))
    new = [name for name in watched if name not in known]
    busy = runs.busy_datasets(instance)
    gone = sorted(known - {*home.dataset_names()} - busy)
    changes: list[Any] = [names.partitions.build_add_request(new)] if new else []
    if gone:
        changes.append(names.partitions.build_delete_request(gone))
    try:
        merge_settings([home.layer()])
    except CoachError as error:  # Every run would fail, and spend its dataset's one try.
        return dg.SensorResult(skip_reason=str(error), dynamic_partitions_requests=changes)

    watcher = Watcher(home)
    watcher.scan(watched)
    requests = (
        dg.RunRequest(
            run_key=change.key,
            partition_key=change.name,
            tags=runs.training_tags(change.name, _NEW if change.is_new else _CHANGED),
        )
        for change in watcher.changes()
        if change.name not in busy
        and not runs.was_requested(instance, change.key)
        and trains_itself(home, change.name)
    )
    if chosen := list(islice(requests, _MAX_RUNS_IN_A_TICK)):
        return dg.SensorResult(chosen, dynamic_partitions_requests=changes)
    waiting = watcher.unsettled()
    more = f" and {len(waiting) - 5} more" if waiting[5:] else ""
    state = f"Waiting for {', '.join(waiting[:5])}{more} to settle." if waiting else "Nothing new."
    reason = " ".join([state, *[*home.naming_faults(), *home.unread_files()][:5]])
    return dg.SensorResult(skip_reason=reason, dynamic_partitions_requests=changes)


def _keep_house(context: dg.SensorEvaluationContext) -> dg.SkipReason:
    home = Home()
    news = runs.reap(context.instance, home)
    if warning := send_waiting(home):
        news.append(warning)
    if count := remove_containers(home):
        news.append(f"Removed {count} leftover container(s).")
    faults = home.naming_faults()
    try:
        if time.time() > float(context.cursor or 0) + _SIZE_SECONDS:
            context.update_cursor(str(time.time()))
            news += keep_within_limit(home)
        merge_settings([home.layer()])
        check_schedule(home)
    except CoachError as error:
        faults.append(str(error))
    message = " ".join([*faults[:5], *news])
    if _note_faults(home, faults):
        raise dg.Failure(message)
    return dg.SkipReason(message or "All is in order.")


def _note_faults(home: Home, faults: list[str]) -> bool:
    """Remember the faults, and return whether any is new. A failed tick would lose its cursor."""
    path = home.folder / "state" / "housekeeping.txt"
    hashes = {json_sha256(fault) for fault in faults}
    known = set(path.read_text().split()) if path.exists() else set()
    if hashes != known:
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            write_text(path, "\n".join(hashes))
    return bool(hashes - known)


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
        execution_fn=lambda context: _retrain(context, names),
    )


def _retrain(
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
            tags = runs.training_tags(name, reason)
            requests.append(dg.RunRequest(name, partition_key=name, tags=tags))
        else:
            skipped[reason].append(name)
    reasons = " ".join(f"Skipped {', '.join(some)}: {why}." for why, some in skipped.items())
    if not requests:
        yield dg.SkipReason(reasons or "There are no datasets.")
    elif reasons:
        context.log.info(reasons)
    yield from requests
