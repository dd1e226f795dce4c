"""A sweep's trials, each as a Dagster run that ends with training."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import dagster as dg

from coach_pipeline.contract.events import Event
from coach_pipeline.defs.assets import TO_TRAINING
from coach_pipeline.defs.launch import Launch
from coach_pipeline.home.layout import Home
from coach_pipeline.stages.sweeps import Trial
from coach_pipeline.training.control import send
from coach_pipeline.training.run_folder import Run
from coach_runtime.errors import TrainingError

SWEEP_TAG, TRIAL_TAG = "coach/sweep", "coach/trial"


class Trials:
    def __init__(
        self, home: Home, instance: dg.DagsterInstance, name: str, overrides: Mapping[str, Any]
    ) -> None:
        self._home, self._instance, self._name, self._overrides = home, instance, name, overrides
        self.id = uuid.uuid4().hex[:8]

    def train(self, trial: Trial, should_stop: Callable[[Event], bool]) -> Run:
        # The first checks the dataset, which also tells the sensor that it has had its run.
        stages = TO_TRAINING if trial.number == 1 else TO_TRAINING[-1:]
        launch = self._launch(trial, {}, str(trial.number), stages=stages)

        def watch(event: Event) -> None:
            if should_stop(event) and (run := launch.folder()):
                with suppress(TrainingError):  # It has ended by itself.
                    send(run, "stop", {}, wait=0)

        return launch.run(watch)

    def send_to_the_gate(self, winner: Trial, watch: Callable[[Event], None]) -> Run:
        """Its training is found done, so this exports, scores and promotes it."""
        return self._launch(winner, {"retrain": False}, "winner").run(watch)

    def _launch(self, trial: Trial, settings: dict[str, Any], title: str, **options: Any) -> Launch:
        params = {**self._overrides["params"], **trial.params}
        overrides = {**self._overrides, **settings, "resume": False, "params": params}
        tags = {SWEEP_TAG: self.id, TRIAL_TAG: title}
        return Launch(self._home, self._instance, self._name, overrides, tags=tags, **options)
