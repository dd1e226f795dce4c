"""The loop. All that is random follows from the seed and the step, so a resumed run is exact."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from coach_pipeline.contract.events import Event
from coach_runtime import files
from coach_runtime.errors import TrainingError
from coach_trainer.host.lifeline import Stopped
from coach_trainer.loop import callbacks as standard
from coach_trainer.loop import replicas
from coach_trainer.loop.gradients import Gradients, NotFinite, seed_everything
from coach_trainer.loop.optimiser import learning_rate
from coach_trainer.loop.records import EpochRecord, History, Snapshot, StepRecord
from coach_trainer.loop.state import LoopState
from coach_trainer.loop.steering import Steering
from coach_trainer.loop.task import TrainingTask


class Loop(LoopState):
    def __init__(
        self,
        task: TrainingTask,
        folder: str | os.PathLike[str],
        *,
        callbacks: Sequence[standard.Callback] = (),
        metrics: Mapping[str, Callable[[TrainingTask], float]] | None = None,
        emit: Callable[[Event], None] = lambda event: None,
        data_id: str = "",
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        """Goes on from a checkpoint in `folder` if there is one, then prepares the task."""
        super().__init__(task, Path(folder), emit, data_id)
        self._metrics = metrics or {}
        self._order: list[int] = []

        self._history, self._best = standard.LossHistory(), standard.BestWeights()
        self.steering = Steering(interrupted)
        self._callbacks = [
            self._history,
            self._best,
            standard.EarlyStopping(),
            standard.Reports(self._best),
            *callbacks,
            self.steering,  # These two save checkpoints, so all others must have had their turn.
            standard.RegularCheckpoints(),
        ]
        self._stateful += self._callbacks
        self._resume()
        if not self.position.finished:
            self._prepare()
        self._gradients = Gradients(task, self._device, self._optimiser.scaler)

    def train(self) -> History:
        try:
            while not self.is_done:
                self.train_epoch()
            return self.finish()
        except Stopped:
            self.save_checkpoint()
            raise

    def train_epoch(self) -> EpochRecord:
        """The rest of this epoch, or as much as comes before a stop, and its validation."""
        while self.position.steps_in_epoch < self.steps_per_epoch:
            self.train_step()
            if self.is_done:
                break
        return self._end_epoch()

    def train_step(self) -> StepRecord:
        """One optimiser step, on the next examples."""
        position = self.position
        if position.steps_in_epoch == self.steps_per_epoch:
            self._end_epoch()
        if position.finished or position.epochs >= self.params.num_epochs:
            raise TrainingError("This run is finished. Start another in a new folder.")
        examples = self._examples_at(position.steps_in_epoch)
        self._gradients.expect(self._examples_at(position.steps_in_epoch + 1), position.epochs)
        rate = learning_rate(self.params, position.steps, self.total_steps, position.rate_set_at)
        with self.clock.step(len(examples) * self.task.units_per_example):
            try:
                terms = self._gradients.accumulate(examples, position.epochs, position.steps)
                if not self._optimiser.step(self.params, rate):
                    raise NotFinite("gradient", examples)
            except NotFinite as fault:
                raise self._diverged(fault) from None
            self.average.update(position.steps)

        loss = sum(terms.values())
        position.steps += 1
        position.steps_in_epoch += 1
        position.epoch_loss_sum += loss * len(examples)
        position.epoch_examples += len(examples)
        position.epoch_seconds += self.clock.recent[-1]
        if self.task.max_seconds:
            self._keep_to(self.task.max_seconds)
        record = StepRecord(position.steps, position.epochs + 1, loss, terms, rate)
        for callback in self._callbacks:
            callback.on_step(self, record)
        return record

    def finish(self) -> History:
        """End the run where it stands. The best weights are in the folder's model.pt."""
        if not self.position.steps:
            raise TrainingError("No step has run, so there is nothing to finish.")
        if self.position.steps < self.total_steps:
            self.request_stop()
        if self.position.steps_in_epoch:
            self._end_epoch()
        self._capture.end()
        epochs = self._history.epochs
        history = History(epochs, epochs[self._best.epoch - 1], self.position.stop_reason)
        for callback in self._callbacks:
            callback.on_finish(self, history)
        self.position.finished = True
        self.save_checkpoint()
        return history

    def snapshot(self) -> Snapshot:
        return Snapshot(
            step=self.position.steps,
            total_steps=self.total_steps,
            epochs_done=self.position.epochs,
            paused=self.steering.paused,
            captured=self._capture.is_captured,
            capture_failures=self._capture.failures,
            capture_failure=self._capture.last_failure,
            unit=self.task.unit,
            seconds_left=self.seconds_left,
            **self.clock.statistics(),
        )

    def _prepare(self) -> None:
        if replicas.is_leader():
            self.task.prepare()
        replicas.gather(None)  # The others then find the leader's work in the cache.
        if not replicas.is_leader():
            self.task.prepare()
        self.task.model.train()
        if self.params.capture:
            self._capture.start()

    def _keep_to(self, seconds: float) -> None:
        """Skip steps, so that the rate has fully decayed when the time is up."""
        position, spent = self.position, replicas.leaders(self.clock.seconds) / seconds
        behind = math.floor(spent * self.total_steps) - position.steps
        skipped = min(max(behind, 0), self.steps_per_epoch - position.steps_in_epoch)
        position.steps += skipped
        position.steps_in_epoch += skipped
        position.skipped_steps += skipped
        if spent >= 1 and position.steps < self.total_steps:
            self.request_stop("the time limit was reached")

    def _examples_at(self, step_in_epoch: int) -> list[int]:
        if not self._order:
            shuffler = np.random.default_rng([self.params.seed, self.position.epochs])
            self._order = shuffler.permutation(len(self.task.example_names)).tolist()
        start = step_in_epoch * self._step_size
        return self._order[start : start + self._step_size]

    def _end_epoch(self) -> EpochRecord:
        position = self.position
        with self.clock.validation():
            metrics = replicas.leaders(self._validate() if replicas.is_leader() else {})
        record = EpochRecord(
            epoch=position.epochs + 1,
            step=position.steps,
            loss=position.epoch_loss_sum / position.epoch_examples,
            metrics=metrics,
            seconds=position.epoch_seconds,
            units_per_second=(
                position.epoch_examples * self.task.units_per_example / position.epoch_seconds
            ),
        )
        position.start_next_epoch()
        self._order = []
        for callback in self._callbacks:
            callback.on_epoch(self, record)
        return record

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        seed_everything(self._device, self.params.seed)
        self.task.model.eval()
        with self.average.applied():
            metrics = self.task.validate() | {n: f(self.task) for n, f in self._metrics.items()}
        self.task.model.train()
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise self._diverged(NotFinite(f"metric {name}", []))
        return {name: float(value) for name, value in metrics.items()}

    def _diverged(self, fault: NotFinite) -> TrainingError:
        names = ", ".join(self.task.example_names[index] for index in fault.examples)
        step = self.position.steps
        where = f"at step {step + 1}, on {names}" if names else f"after step {step}"
        kept = f" The best weights so far are in {files.WEIGHTS}." if self._best.epoch else ""
        return TrainingError(
            f"The {fault.what} became NaN or infinite {where}. "
            f"Lower learning_rate (now {self.params.learning_rate:g}).{kept}"
        )
