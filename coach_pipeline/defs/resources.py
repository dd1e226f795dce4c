"""The run's settings, and the resource that runs the trainer."""

import errno
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dagster as dg

from coach_pipeline.contract.events import Listener
from coach_pipeline.defs import claims, runs
from coach_pipeline.defs.fleet.queues import worker_name
from coach_pipeline.defs.form import filled_in, settings_form
from coach_pipeline.defs.relay import Relay
from coach_pipeline.defs.stopping import say_stopped_plainly
from coach_pipeline.home.layout import Home
from coach_pipeline.home.webhook import notify, send_waiting
from coach_pipeline.labelling.marks import adopt_marks
from coach_pipeline.stages.project import Project
from coach_pipeline.training import device_queue
from coach_pipeline.triggers import attempts
from coach_pipeline.triggers.watch import Watcher
from coach_runtime import errors

_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 2, 300
_MIN_FREE = 50 * 10**6
_WOULD_REPEAT = (errors.DatasetError, errors.SettingsError, errors.TrainingError)


def attempt_id(context: dg.AssetExecutionContext) -> str:
    return context.run.root_run_id or context.run.run_id


def tagged_run(context: dg.AssetExecutionContext) -> str | None:
    stored = context.instance.get_run_by_id(context.run.run_id)
    return stored.tags.get(runs.RUN_TAG) if stored else None


class Projects:
    """Opens a partition's project, with the Launchpad's settings on top of coach.yaml."""

    def __init__(self, overrides: Mapping[str, Any], until_the_end: ExitStack) -> None:
        self._overrides, self._until_the_end = overrides, until_the_end
        self._project: Project | None = None  # One for all the steps that this process runs.

    @contextmanager
    def open(
        self, context: dg.AssetExecutionContext, emit: Listener, first: bool
    ) -> Iterator[Project]:
        """Within the block, a user's mistake fails the asset with its message and nothing more.

        A fault that another try may fix has the step retried. `first` is for a run's first step.
        """
        home, project = Home(), self._project
        try:
            if first_use := home.create():
                context.log.info(first_use)
            if first:
                _begin(context, home)
            if not project:
                self._until_the_end.enter_context(home.using(context.partition_key))
                project = self._project = Project(home, context.partition_key, self._overrides)
            project.emit = emit
            yield project
        except Exception as raised:
            error = _explained(raised, home)
            if isinstance(error, errors.Interrupted):
                _retry(context, error, project.settings.retries if project else 0)
            elif project and isinstance(error, _WOULD_REPEAT):
                with suppress(OSError):
                    attempts.end(project, attempt_id(context), str(error))
            _tell_of_failure(context, home, error)
            if isinstance(error, errors.CoachError):
                raise dg.Failure(str(error)) from None
            raise


def _begin(context: dg.AssetExecutionContext, home: Home) -> None:
    if reason := context.run.tags.get(runs.REASON_TAG):
        context.log.info(f"Started because {reason}.")
        Watcher(home).wait_until_settled(context.partition_key, context.log.info)
    selection = context.run.asset_selection  # None or empty for all.
    if not selection or any(key.path[-1] == "training_run" for key in selection):
        adopt_marks(home, context.partition_key)
        attempts.begin(home, context.partition_key, attempt_id(context))


def _explained(error: Exception, home: Home) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return errors.Interrupted(f"The disk of {home.folder} is full. Free some space.")
    if isinstance(getattr(error, "orig", None), sqlite3.OperationalError):
        return errors.Interrupted(
            f"Dagster could not write its history ({error.__cause__}). Its disk may be full."
        )
    return error


def _wait_for_space(home: Home) -> None:
    """On a full disk, Dagster cannot even record a retry."""
    deadline = time.monotonic() + _MAX_RETRY_SECONDS
    while shutil.disk_usage(home.folder).free < _MIN_FREE and time.monotonic() < deadline:
        time.sleep(2)


def _retry(context: dg.AssetExecutionContext, error: Exception, retries: int) -> None:
    """Not a RetryPolicy, which would take Terminate for a fault and retry that too."""
    if (tries := context.retry_number) < retries:
        _wait_for_space(Home())
        seconds = min(_FIRST_RETRY_SECONDS * 4**tries, _MAX_RETRY_SECONDS)
        context.log.warning(f"{error}\n\nRetry {tries + 1} of {retries} follows in {seconds} s.")
        raise dg.RetryRequested(retries, seconds) from error


def _tell_of_failure(context: dg.AssetExecutionContext, home: Home, error: Exception) -> None:
    name, asset = context.partition_key, context.asset_key.to_user_string()
    fields = {"dataset": name, "run": tagged_run(context), "dagster_run": context.run.run_id}
    if warning := notify(home, "failed", f"{asset} of {name} failed: {error}", **fields):
        context.log.warning(warning)


@dg.resource(config_schema=settings_form(), description="Overrides coach.yaml for this run.")
def settings_resource(context: dg.InitResourceContext) -> Iterator[Projects]:
    home, instance, run = Home(), context.instance, context.run
    with ExitStack() as stack:
        stack.enter_context(device_queue.held_to_the_end())
        if instance and run and not instance.is_ephemeral:
            say_stopped_plainly(instance)
            if not run.remote_job_origin:  # Started from a command line, so no daemon can retry it.
                instance.add_run_tags(run.run_id, {"dagster/max_retries": "0"})
            if not worker_name():  # In a fleet, the process that hands out the steps does this.
                with suppress(OSError):  # The first step says what is wrong with the home.
                    stack.enter_context(claims.claimed_run(home, run.run_id))
                    if runs.reap(instance, home):
                        send_waiting(home)
        yield Projects(filled_in(context.resource_config or {}), stack)


class PodmanResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Runs the trainer in a container, or as a local process, and streams its events."""

    def listener(self, context: dg.AssetExecutionContext) -> Listener:
        return Relay(context)
