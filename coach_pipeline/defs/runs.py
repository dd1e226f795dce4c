"""Dagster's runs: which are really alive, and how one that was stopped is shown."""

import os
import signal
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import dagster as dg
from dagster_shared.error import SerializableErrorInfo

from coach_pipeline.home.layout import Home
from coach_pipeline.home.webhook import store_event
from coach_pipeline.locks import holding, is_held
from coach_runtime.storage import partial_path

RUN_TAG = "coach/run"  # Names the run folder, for this Dagster run and any re-execution of it.
REASON_TAG = "coach/reason"  # Why the sensor or the schedule started it.
TRAINING_TAG = "coach/training"  # The dataset's name, on the runs that dagster.yaml has take turns.
PARTITION_TAG = "dagster/partition"
LINE_JOB = "review_the_line"

_Status = dg.DagsterRunStatus
_EXECUTING = [_Status.STARTED, _Status.CANCELING]
_UNFINISHED = [_Status.NOT_STARTED, _Status.QUEUED, _Status.STARTING, *_EXECUTING]
_UNCLAIMED_SECONDS, _CANCEL_SECONDS = 120, 20
_CANCELING = dg.DagsterEventType.RUN_CANCELING
_FAILURE_CLASS = "dagster._core.definitions.events.Failure: "
_DIED = "The run's process died: it was killed, or its disk filled, or the machine restarted."
STOPPED = (
    "Stopped. Any checkpoint is kept. To go on from it, press Re-execute, or run "
    "`coach train DIR --resume`."
)
_STOPPING = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)


def busy_datasets(instance: dg.DagsterInstance, of_the_line: bool = False) -> set[str]:
    """Return those with an unfinished training. `of_the_line` asks for runs on their logs."""
    runs = instance.get_runs(dg.RunsFilter(statuses=_UNFINISHED))
    return _datasets_of(run for run in runs if _is_of_the_line(run) == of_the_line)


def _is_of_the_line(run: dg.DagsterRun) -> bool:
    return run.job_name.endswith(LINE_JOB)


def training_tags(name: str, reason: str) -> dict[str, str]:
    return {TRAINING_TAG: name, REASON_TAG: reason}


def datasets_with_news(instance: dg.DagsterInstance, since: datetime) -> set[str]:
    """Return those with a run that has changed since that time."""
    return _datasets_of(instance.get_runs(dg.RunsFilter(updated_after=since)))


def _datasets_of(runs: Iterable[dg.DagsterRun]) -> set[str]:
    return {run.tags[PARTITION_TAG] for run in runs if PARTITION_TAG in run.tags}


def last_failure(instance: dg.DagsterInstance, name: str) -> str | None:
    """Return why the dataset's last training failed, or its last run on its log, if one did."""
    ended = dg.RunsFilter(tags={PARTITION_TAG: name}, statuses=[_Status.SUCCESS, _Status.FAILURE])
    # Hourly runs on the log would hide a training from any short list of the latest runs.
    trained = dg.RunsFilter(tags={TRAINING_TAG: name}, statuses=ended.statuses)
    latest = [run for wanted in (trained, ended) for run in instance.get_runs(wanted, limit=1)]
    failed = next((run for run in latest if run.is_failure), None)
    return _cause(instance, failed) if failed else None


def _cause(instance: dg.DagsterInstance, run: dg.DagsterRun) -> str:
    """Return the first line of the run's error."""
    kinds = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.RUN_FAILURE}
    for record in instance.get_records_for_run(run.run_id, of_type=kinds, limit=1).records:
        event: Any = record.event_log_entry.dagster_event
        error = event.event_specific_data and event.event_specific_data.error
        message = (error.cause or error).message if error else event.message
        return str(message).removeprefix(_FAILURE_CLASS).strip().partition("\n")[0]
    return f"Run {run.run_id[:8]} has failed."


def was_requested(instance: dg.DagsterInstance, run_key: str) -> bool:
    return bool(instance.get_run_ids(dg.RunsFilter(tags={"dagster/run_key": run_key}), limit=1))


def reap(instance: dg.DagsterInstance, home: Home) -> list[str]:
    """End the runs whose process has died. Dagster alone would show them as running for ever.

    The webhook hears of them at the next `send_waiting`.
    """
    news: list[str] = []
    running = of_runs(home)
    for path in abandoned(running):
        # A run of another instance is left for that one to find.
        if run := instance.get_run_by_id(path.name):
            news += _end(instance, home, run)
            path.unlink(missing_ok=True)
    for path in abandoned(of_steps(home)):
        if not is_held(running / path.stem):  # A living run sends its own steps again.
            path.unlink(missing_ok=True)
    # After its own restart or a Reload, the code server no longer knows whom to tell.
    for run in instance.get_runs(dg.RunsFilter(statuses=[_Status.CANCELING])):
        is_overdue = _seconds_since_event(instance, run, _CANCELING) > _CANCEL_SECONDS
        if is_overdue and interrupt_run(home, run.run_id):
            news.append(f"Stopped run {run.run_id[:8]}, which had not heard of Terminate.")
    # A process can also die before its claim, or after. Only the home's own instance has no
    # other project's runs, which claim nothing.
    if not instance.is_ephemeral and Path(instance.root_directory) in (home.dagster, home.fleet):
        for run in instance.get_runs(dg.RunsFilter(statuses=_EXECUTING)):
            is_claimed = (running / run.run_id).exists()
            if not is_claimed and _seconds_since_event(instance, run) > _UNCLAIMED_SECONDS:
                news += _end(instance, home, run)
    return news


def _seconds_since_event(
    instance: dg.DagsterInstance, run: dg.DagsterRun, kind: dg.DagsterEventType | None = None
) -> float:
    """Return the age of the run's last event, or its last of that kind, or 0 if it has none."""
    last = instance.get_records_for_run(run.run_id, None, kind, 1, ascending=False).records
    return time.time() - last[0].timestamp if last else 0


def _end(instance: dg.DagsterInstance, home: Home, run: dg.DagsterRun) -> Iterator[str]:
    if run.status == _Status.CANCELING:
        instance.report_run_canceled(run, _DIED)
    elif run.status == _Status.STARTED:
        instance.report_run_failed(run, _DIED)
    yield f"The process of run {run.run_id[:8]} has died."
    ended = instance.get_run_by_id(run.run_id) or run
    if ended.status == _Status.FAILURE and ended.tags.get("dagster/will_retry") != "true":
        name = run.tags.get(PARTITION_TAG)
        fields = {"dataset": name, "run": ended.tags.get(RUN_TAG), "dagster_run": run.run_id}
        try:
            # Not sent yet: a slow webhook would cost a sensor's tick its timeout for each run.
            warning = store_event(home, "failed", f"A run of {name} failed. {_DIED}", **fields)
        except OSError as error:
            warning = f"The webhook was not told, and the event cannot be kept: {error}."
        if warning:
            yield warning


def of_runs(home: Home) -> Path:
    """Return the folder with a file for each Dagster run, named by its id."""
    return home.folder / "state" / "running"


def of_steps(home: Home) -> Path:
    """Return the folder with a file for each step on a worker, named `RUN_ID.TASK_ID`."""
    return home.folder / "state" / "steps"


@contextmanager
def claimed(path: Path, content: str = "") -> Iterator[None]:
    """Hold a locked file for the block. If the process dies, the file stays, unlocked."""
    partial = partial_path(path)
    with holding(partial):
        partial.write_text(content)
        partial.replace(path)  # Locked before anyone can see it.
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def claimed_run(home: Home, run_id: str) -> AbstractContextManager[None]:
    return claimed(of_runs(home) / run_id, f"{socket.gethostname()} {os.getpid()}")


def interrupt_run(home: Home, run_id: str) -> bool:
    """Send a run SIGINT, only once, if its process is on this machine."""
    path = of_runs(home) / run_id
    with suppress(OSError, ValueError):
        host, _, pid = path.read_text().partition(" ")
        if host == socket.gethostname() and is_held(path):
            os.truncate(path, 0)
            os.kill(int(pid), signal.SIGINT)
            return True
    return False


def abandoned(folder: Path, pattern: str = "[!.]*") -> list[Path]:
    return [path for path in folder.glob(pattern) if not is_held(path) and path.exists()]


def any_alive(home: Home) -> bool:
    return any(map(is_held, of_runs(home).glob("*")))


def log_cancellation(instance: dg.DagsterInstance) -> None:
    """Replace the stack traces of a cancelled run, in the events that this process records."""
    if "handle_new_event" in vars(instance):
        return
    record = instance.handle_new_event

    def handle_new_event(entry: dg.EventLogEntry, **options: Any) -> None:
        event: Any = entry.dagster_event
        is_end = event and (event.is_step_failure or event.event_type_value == "PIPELINE_CANCELED")
        run = instance.get_run_by_id(entry.run_id) if is_end else None
        if event and run and run.status in _STOPPING:
            error = SerializableErrorInfo(STOPPED, [], None) if event.is_step_failure else None
            data = event.event_specific_data and event.event_specific_data._replace(error=error)
            event = event._replace(event_specific_data=data, message=STOPPED)
            entry = entry._replace(dagster_event=event, user_message=STOPPED, error_info=None)
        record(entry, **options)

    instance.handle_new_event = handle_new_event  # type: ignore[method-assign,assignment]
