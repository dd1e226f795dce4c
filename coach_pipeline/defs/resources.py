"""The resource that runs the trainer, and the one that gives each step its dataset's project."""

import errno
import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import dagster as dg
from pydantic import Field

from coach_pipeline.contract.events import Event, Listener, ignore
from coach_pipeline.datasets.archive_paths import with_archive_paths
from coach_pipeline.defs import runs
from coach_pipeline.defs.fleet.services import worker_name
from coach_pipeline.defs.form import UNSET, filled_in, settings_form
from coach_pipeline.defs.relay import LogLines, Relay
from coach_pipeline.defs.runs import log_cancellation
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import Layer
from coach_pipeline.home.webhook import notify, send_waiting
from coach_pipeline.labelling.marks import adopt_marks
from coach_pipeline.stages.project import Project
from coach_pipeline.training import device_queue, runners
from coach_pipeline.training.context import Placement, RunnerChoice
from coach_pipeline.training.runners import JobRequest, JobResult, Runner
from coach_pipeline.triggers import attempts
from coach_pipeline.triggers.watch import Watcher
from coach_runtime import errors
from coach_runtime.models.devices import DeviceChoice

_FIRST_RETRY_SECONDS = 2
_MAX_RETRY_SECONDS = 300
_MIN_FREE = 50 * 10**6
_WOULD_REPEAT = (errors.DatasetError, errors.SettingsError, errors.TrainingError)


def _setting(name: str) -> Any:
    # With a plain default, run config that gives one field would reset all the others.
    description = Placement.model_fields[name].description
    return Field(default_factory=lambda: UNSET, description=description)


class PodmanResource(dg.ConfigurableResource):  # type: ignore[type-arg]
    """Runs the trainer's containers. A field that is left out is as in coach.yaml."""

    runner: Literal[RunnerChoice, "as in coach.yaml"] = _setting("runner")
    image: str = _setting("image")
    device: Literal[DeviceChoice, "as in coach.yaml"] = _setting("device")
    gpus: str = _setting("gpus")
    memory: str = _setting("memory")

    def run(self, request: JobRequest) -> JobResult:
        """Start the trainer for one job, stream its events to the step, and return its result."""
        relay = Relay(dg.AssetExecutionContext.get(), request.emit)
        try:
            return runners.execute(runners.command_line(request), request, relay)
        finally:
            runners.clean_up(request)


def settings_resource(watch: Listener = ignore) -> dg.ResourceDefinition:
    """Return the resource that holds a run's own settings. `watch` sees each event too."""

    @dg.resource(config_schema=settings_form(), description="Overrides coach.yaml for this run.")
    def settings(context: dg.InitResourceContext) -> Iterator[RunSettings]:
        with ExitStack() as exit_stack:
            exit_stack.enter_context(device_queue.hold_device())
            if context.instance and context.run and not context.instance.is_ephemeral:
                _claim_run(context.instance, context.run, exit_stack)
            yield RunSettings(filled_in(context.resource_config or {}), watch, exit_stack)

    return settings


class RunSettings:
    """Opens a partition's project, with the run's own settings on top of coach.yaml."""

    def __init__(
        self, overrides: Mapping[str, Any], watch: Listener, exit_stack: ExitStack
    ) -> None:
        self._overrides = overrides
        self._watch = watch
        self._exit_stack = exit_stack
        self._project: Project | None = None  # One for all the steps that this process runs.

    @contextmanager
    def open(self, context: dg.AssetExecutionContext, podman: Runner) -> Iterator[Project]:
        """Yield the project. A user's mistake then fails the asset with only its message.

        A fault that another try may fix has the step retried.
        """
        home = Home()
        log = LogLines(context)

        def emit(event: Event) -> None:
            log(event)
            self._watch(event)

        try:
            if first_use := home.create():
                context.log.info(first_use)
            if context.asset_key.path[-1] == "dataset":
                _begin(context, home)
            self._project = self._project or self._new_project(home, context.partition_key, podman)
            self._project.emit = emit
            yield self._project
        except Exception as raised:
            error = _explained(raised, home)
            if self._project and isinstance(error, errors.Interrupted):
                _retry(context, error, self._project.settings.retries)
            elif self._project and isinstance(error, _WOULD_REPEAT):
                with suppress(OSError):
                    attempts.end(self._project, attempt_id(context), str(error))
            _tell_of_failure(context, home, error)
            if isinstance(error, errors.CoachError):
                raise dg.Failure(with_archive_paths(str(error))) from None
            raise

    def _new_project(self, home: Home, name: str, podman: Runner) -> Project:
        self._exit_stack.enter_context(home.using(name))
        project = Project(home, name, self._overrides)
        project.runner = podman
        for field in PodmanResource.model_fields:
            value = getattr(podman, field, UNSET)  # A replacement need not have every field.
            if value != UNSET and field not in self._overrides:
                project.placement[field] = value
        Layer("The podman resource", {}).check(Placement, project.placement)
        return project


def attempt_id(context: dg.AssetExecutionContext) -> str:
    return context.run.root_run_id or context.run.run_id


def tagged_run(context: dg.AssetExecutionContext) -> str | None:
    stored = context.instance.get_run_by_id(context.run.run_id)
    return stored.tags.get(runs.RUN_TAG) if stored else None


def _claim_run(instance: dg.DagsterInstance, run: dg.DagsterRun, exit_stack: ExitStack) -> None:
    """Mark the run as alive until the stack closes, and end those whose process has died."""
    log_cancellation(instance)
    if not run.remote_job_origin:  # Started from a command line, so no daemon can retry it.
        instance.add_run_tags(run.run_id, {"dagster/max_retries": "0"})
    if not worker_name():  # In a fleet, the process that hands out the steps does this.
        home = Home()
        with suppress(OSError):  # The first step says what is wrong with the home.
            exit_stack.enter_context(runs.claimed_run(home, run.run_id))
            if runs.reap(instance, home):
                send_waiting(home)


def _begin(context: dg.AssetExecutionContext, home: Home) -> None:
    if reason := context.run.tags.get(runs.REASON_TAG):
        context.log.info(f"Started because {reason}.")
        Watcher(home).wait_until_settled(context.partition_key, context.log.info)
    selection = context.run.asset_selection  # None or empty for all.
    if not selection or any(key.path[-1] == "training_run" for key in selection):
        # A run from the UI or a command line has no such tag yet.
        name = context.partition_key
        context.instance.add_run_tags(context.run.run_id, {runs.TRAINING_TAG: name})
        adopt_marks(home, name)
        attempts.begin(home, name, attempt_id(context))


def _explained(error: Exception, home: Home) -> Exception:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return errors.Interrupted(f"The disk of {home.folder} is full. Free some space.")
    if isinstance(getattr(error, "orig", None), sqlite3.OperationalError):
        return errors.Interrupted(
            f"Dagster could not write its history ({error.__cause__}). Its disk may be full."
        )
    return error


def _retry(context: dg.AssetExecutionContext, error: Exception, retries: int) -> None:
    """Ask Dagster to retry this step, with back-off, unless it has had its retries."""
    # Not by a RetryPolicy, which would take Terminate for a fault and retry that too.
    tries = context.retry_number
    if tries < retries:
        # On a full disk, Dagster cannot even record a retry.
        deadline = time.monotonic() + _MAX_RETRY_SECONDS
        while shutil.disk_usage(Home().folder).free < _MIN_FREE and time.monotonic() < deadline:
            time.sleep(2)
        seconds = min(_FIRST_RETRY_SECONDS * 4**tries, _MAX_RETRY_SECONDS)
        context.log.warning(f"{error}\n\nRetry {tries + 1} of {retries} follows in {seconds} s.")
        raise dg.RetryRequested(retries, seconds) from error


def _tell_of_failure(context: dg.AssetExecutionContext, home: Home, error: Exception) -> None:
    name = context.partition_key
    asset = context.asset_key.to_user_string()
    fields = {"dataset": name, "run": tagged_run(context), "dagster_run": context.run.run_id}
    message = with_archive_paths(f"{asset} of {name} failed: {error}")
    if warning := notify(home, "failed", message, **fields):
        context.log.warning(warning)
