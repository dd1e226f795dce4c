"""Terminate is no fault, so a run's page says "Stopped" where Dagster would print stack traces."""

from typing import Any

import dagster as dg
from dagster_shared.error import SerializableErrorInfo

STOPPED = (
    "Stopped. Any checkpoint is kept. To go on from it, press Re-execute, or run "
    "`coach train DIR --resume`."
)
_STOPPING = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)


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
