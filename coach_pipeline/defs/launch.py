"""What the command line asks of Dagster."""

import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from coach_pipeline.contract import job as files
from coach_pipeline.contract.errors import Interrupted, TrainingError
from coach_pipeline.contract.events import Event, Notice, parse_event
from coach_pipeline.defs.assemble import assemble
from coach_pipeline.defs.assets import TO_PROMOTION, promoted_model
from coach_pipeline.defs.instance import open_instance
from coach_pipeline.defs.metadata import version_metadata
from coach_pipeline.defs.names import PLAIN
from coach_pipeline.defs.resources import PodmanResource, settings_resource
from coach_pipeline.defs.runs import PARTITION_TAG, RUN_TAG, busy_datasets, reap
from coach_pipeline.defs.stage import Stage, chain
from coach_pipeline.fleet.services import is_fleet
from coach_pipeline.home.layout import Home
from coach_pipeline.training.run import Run

_LAUNCH_TAG = ".dagster/coach_launch"  # The UI hides tags that start so.
_FOLLOW_SECONDS = 0.5


@dataclass(frozen=True)
class Launch:
    """One Dagster run: in this process, or on the fleet's workers."""

    home: Home
    instance: dg.DagsterInstance
    name: str
    overrides: Mapping[str, Any]
    stages: Sequence[Stage] = tuple(TO_PROMOTION)
    tags: Mapping[str, str] = field(default_factory=dict)
    _id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def run(self, watch: Callable[[Event], None]) -> Run:
        options = {
            "instance": self.instance,
            "tags": {**self.tags, _LAUNCH_TAG: self._id, PARTITION_TAG: self.name},
            "run_config": {
                "resources": {"settings": {"config": self.overrides}},
                "loggers": {"console": {"config": {"log_level": "CRITICAL"}}},
            },
            "raise_on_error": False,
        }
        result = self._on_workers(watch, options) if is_fleet() else self._here(watch, options)
        if result.success and (run := self.folder()):
            return run
        raise _failure(result)

    def folder(self) -> Run | None:
        """Known once training has begun."""
        for stored in self.instance.get_runs(dg.RunsFilter(tags={_LAUNCH_TAG: self._id})):
            if RUN_TAG in stored.tags:
                return Run(self.home.runs(self.name).resolve() / stored.tags[RUN_TAG])
        return None

    def _here(self, watch: Callable[[Event], None], options: dict[str, Any]) -> Any:
        class WatchedPodman(PodmanResource):
            def listeners(self, context: dg.AssetExecutionContext) -> list[Callable[[Event], None]]:
                return [*super().listeners(context), watch]

        resources = {"settings": settings_resource, "podman": WatchedPodman()}
        assets = chain(self.stages, PLAIN)
        return dg.materialize(assets, partition_key=self.name, resources=resources, **options)

    def _on_workers(self, watch: Callable[[Event], None], options: dict[str, Any]) -> Any:
        watch(Notice(message="Waiting for a worker."))
        ended, keys = threading.Event(), [PLAIN.key(stage.name) for stage in self.stages]
        follower = threading.Thread(target=self._follow, args=(watch, ended), daemon=True)
        follower.start()
        try:
            return dg.execute_job(dg.reconstructable(main_job), asset_selection=keys, **options)
        finally:
            ended.set()
            follower.join()

    def _follow(self, watch: Callable[[Event], None], ended: threading.Event) -> None:
        """The trainer's events, from the shared home."""
        run, position, is_last = None, 0, False
        while not is_last:
            is_last = ended.wait(_FOLLOW_SECONDS if run else 4 * _FOLLOW_SECONDS)
            if (run := run or self.folder()) and run.has(files.EVENTS):
                # Opened each time, since only then does NFS show what another machine wrote.
                with (run.folder / files.EVENTS).open("rb") as log:
                    log.seek(position)
                    while (line := log.readline()).endswith(b"\n"):
                        position += len(line)
                        watch(parse_event(line.decode(errors="replace")))


def main_job() -> dg.JobDefinition:
    """Workers find the job again by this function's name."""
    return assemble(PLAIN).resolve_job_def("train_and_promote")


def _failure(result: Any) -> TrainingError:
    for event in result.all_events:
        step = event.step_key or "The run"
        if event.is_step_failure and (data := event.step_failure_data.user_failure_data):
            return TrainingError(f"{step} failed: {data.description}")
        if event.is_failure and (error := event.event_specific_data.error):
            if error.cls_name == "DagsterExecutionInterruptedError":
                break
            return TrainingError(f"{step} failed: {(error.cause or error).to_string()}")
    return Interrupted("The run was stopped. The same command goes on from its last checkpoint.")


def report_switch(home: Home, name: str, version: int, message: str) -> None:
    """So that the UI shows what is current after a promotion or a rollback by hand."""
    with open_instance(home) as instance:
        instance.report_runless_asset_event(
            dg.AssetMaterialization(
                PLAIN.key(promoted_model.name),
                partition=name,
                metadata={"decision": message, **version_metadata(home.registry(name), version)},
            )
        )


def datasets_at_work(home: Home) -> set[str]:
    if not home.datasets.is_dir():
        return set()
    with open_instance(home) as instance:
        reap(instance, home)
        return busy_datasets(instance)
