"""What the command line asks of Dagster."""

import multiprocessing
import signal
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import dagster as dg

from coach_pipeline.contract.events import Event, Listener, Notice, parse_event
from coach_pipeline.defs.assets import TO_PROMOTION, TO_TRAINING, promoted_model
from coach_pipeline.defs.fleet.services import is_fleet
from coach_pipeline.defs.instance import open_instance
from coach_pipeline.defs.jobs import assemble
from coach_pipeline.defs.metadata import version_metadata
from coach_pipeline.defs.partitions import PLAIN
from coach_pipeline.defs.processes import end_with_parent
from coach_pipeline.defs.resources import PodmanResource, settings_resource
from coach_pipeline.defs.runs import PARTITION_TAG, RUN_TAG
from coach_pipeline.defs.stage import Stage, chain
from coach_pipeline.home.layout import Home
from coach_pipeline.training.control import send
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.errors import Interrupted, TrainingError

if TYPE_CHECKING:  # Optuna is slow to import.
    from coach_pipeline.stages.sweeps import Trial

SWEEP_TAG = "coach/sweep"
TRIAL_TAG = "coach/trial"
_LAUNCH_TAG = ".dagster/coach_launch"  # The UI hides tags that start so.
_FOLLOW_SECONDS = 0.5
_STOPPED = "The run was stopped. The same command goes on from its last checkpoint."

Failure = TrainingError | None


@dataclass(frozen=True)
class Launch:
    """One Dagster run: in this process, or on the fleet's workers."""

    home: Home
    instance: dg.DagsterInstance
    name: str
    overrides: Mapping[str, Any]
    stages: Sequence[Stage] = tuple(TO_PROMOTION)
    tags: Mapping[str, str] = field(default_factory=dict)
    _id: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)

    def run(self, watch: Listener) -> Run:
        options = {
            "tags": {**self.tags, _LAUNCH_TAG: self._id, PARTITION_TAG: self.name},
            "run_config": {
                "resources": {"settings": {"config": self.overrides}},
                "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
            },
            "raise_on_error": False,
        }
        failure = self._on_workers(watch, options) if is_fleet() else self._here(watch, options)
        run = self.folder()
        if failure or not run:
            raise failure or Interrupted(_STOPPED)
        return run

    def folder(self) -> Run | None:
        """Return the run's folder, once training has begun."""
        for stored in self.instance.get_runs(dg.RunsFilter(tags={_LAUNCH_TAG: self._id})):
            if RUN_TAG in stored.tags:
                return Run(self.home.runs(self.name).resolve() / stored.tags[RUN_TAG])
        return None

    def _here(self, watch: Listener, options: dict[str, Any]) -> Failure:
        resources = {"settings": settings_resource(watch), "podman": PodmanResource()}
        assets = chain(self.stages, PLAIN)
        options |= {"partition_key": self.name, "instance": self.instance}
        return _failure(dg.materialize(assets, resources=resources, **options))

    def _on_workers(self, watch: Listener, options: dict[str, Any]) -> Failure:
        """Launch from a process of its own, as two runs in one deadlock in Dagster's logging."""
        watch(Notice(message="Waiting for a worker."))
        options["asset_selection"] = [PLAIN.key(stage.name) for stage in self.stages]
        spawner = multiprocessing.get_context("spawn")
        ours, theirs = spawner.Pipe()
        arguments = (self.instance.get_ref(), options, theirs)
        process = spawner.Process(target=_execute, args=arguments, daemon=True)
        process.start()
        theirs.close()
        try:
            self._follow(watch, ours)
            failure: Failure = ours.recv()
        except EOFError:
            return Interrupted(_STOPPED)
        finally:
            process.terminate()
            process.join()
        return failure

    def _follow(self, watch: Listener, result: Connection) -> None:
        """Show the trainer's events, from the shared home, until the result is there."""
        run = None
        position = 0
        is_last = False
        while not is_last:
            is_last = result.poll(_FOLLOW_SECONDS)
            run = run or self.folder()
            if run and run.has(files.EVENTS):
                # Opened each time, since only then does NFS show what another machine wrote.
                with (run.folder / files.EVENTS).open("rb") as log:
                    log.seek(position)
                    while (line := log.readline()).endswith(b"\n"):
                        position += len(line)
                        watch(parse_event(line.decode(errors="replace")))


@dataclass(frozen=True)
class Trials:
    """A sweep's trials, each as a Dagster run that ends with training."""

    base: Launch
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:8])

    def train(self, trial: "Trial", should_stop: Callable[[Event], bool]) -> Run:
        # The first checks the dataset, which also tells the sensor that it has had its run.
        stages = TO_TRAINING if trial.number == 1 else TO_TRAINING[-1:]
        launch = replace(self._launch(trial, str(trial.number)), stages=stages)

        def watch(event: Event) -> None:
            run = launch.folder() if should_stop(event) else None
            if run:
                with suppress(TrainingError):  # It has ended by itself.
                    send(run, "stop", {}, wait=0)

        return launch.run(watch)

    def send_to_the_gate(self, winner: "Trial", watch: Listener) -> Run:
        """Export, score and promote the winner, whose training is found done."""
        return self._launch(winner, "winner", retrain=False).run(watch)

    def _launch(self, trial: "Trial", title: str, **settings: Any) -> Launch:
        params = {**self.base.overrides["params"], **trial.params}
        overrides = {**self.base.overrides, **settings, "resume": False, "params": params}
        return replace(self.base, overrides=overrides, tags={SWEEP_TAG: self.id, TRIAL_TAG: title})


def main_job() -> dg.JobDefinition:
    """Return the job. Workers find it again by this function's name."""
    return assemble(PLAIN).resolve_job_def("train_and_promote")


def report_switch(home: Home, name: str, version: int, message: str) -> None:
    """Have the UI show what is current after a promotion or a rollback by hand."""
    with open_instance(home) as instance:
        instance.report_runless_asset_event(
            dg.AssetMaterialization(
                PLAIN.key(promoted_model.name),
                partition=name,
                metadata={"decision": message, **version_metadata(home.registry(name), version)},
            )
        )


def _execute(reference: Any, options: dict[str, Any], result: Connection) -> None:
    end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt, BrokenPipeError),
        dg.DagsterInstance.from_ref(reference) as instance,
    ):
        failure = _failure(dg.execute_job(dg.reconstructable(main_job), instance, **options))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        result.send(failure)


def _failure(result: Any) -> Failure:
    if result.success:
        return None
    for event in result.all_events:
        step = event.step_key or "The run"
        if event.is_step_failure and (data := event.step_failure_data.user_failure_data):
            return TrainingError(f"{step} failed: {data.description}")
        if event.is_failure and (error := event.event_specific_data.error):
            if error.cls_name == "DagsterExecutionInterruptedError":
                break
            return TrainingError(f"{step} failed: {(error.cause or error).to_string()}")
    return Interrupted(_STOPPED)
