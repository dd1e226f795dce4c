"""The loop. All that is random follows from the seed and the step, so a resumed run is exact."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coach_pipeline.contract import job as files
from coach_pipeline.contract.control import check_live
from coach_pipeline.contract.errors import TrainingError
from coach_pipeline.contract.events import Checkpoint, Event, Notice
from coach_pipeline.contract.params import Params, essential
from coach_trainer.lifeline import Stopped
from coach_trainer.loop import callbacks as standard
from coach_trainer.loop import replicas
from coach_trainer.loop.average import MovingAverage
from coach_trainer.loop.capture import Capture
from coach_trainer.loop.checkpoints import Checkpoints
from coach_trainer.loop.clock import Clock
from coach_trainer.loop.gradients import Gradients, NotFinite, seed_everything
from coach_trainer.loop.optimiser import Optimiser, learning_rate
from coach_trainer.loop.precision import low_precision
from coach_trainer.loop.records import EpochRecord, History, Position, Snapshot, StepRecord
from coach_trainer.loop.steering import Steering
from coach_trainer.loop.task import Task
from coach_trainer.loop.weights import apply_weights, copy_weights, serialise


class Loop:
    def __init__(
        self,
        task: Task,
        folder: str | os.PathLike[str],
        *,
        callbacks: Sequence[standard.Callback] = (),
        metrics: Mapping[str, Callable[[Task], float]] | None = None,
        emit: Callable[[Event], None] = lambda event: None,
        data_id: str = "",
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        """Goes on from a checkpoint in `folder` if there is one, then prepares the task."""
        self.task, self.folder, self._metrics = task, Path(folder), metrics or {}
        self.emit = replicas.from_leader_only(emit)
        self.folder.mkdir(parents=True, exist_ok=True)
        params, examples = task.params, len(task.example_names)
        self._step_size = params.batch_size * params.gradient_accumulation * replicas.count()
        self.steps_per_epoch = math.ceil(examples / self._step_size)
        self.total_steps = self.steps_per_epoch * params.num_epochs
        self._work = essential(params.model_dump(mode="json")) | {
            "the dataset": data_id,
            "the number of examples": examples,
            "the number of processes": replicas.count(),
        }

        named = task.model.named_parameters()
        factors: dict[torch.Tensor, float] = {
            w: task.rate_factor(name) for name, w in named if w.requires_grad
        }
        weights = list(factors)
        if not (weights and examples):
            raise TrainingError("There is nothing to train. Give the task examples and weights.")
        self._device = weights[0].device
        self.position, self.clock = Position(), Clock(self._device)
        self.average = MovingAverage(weights, params.moving_average)
        scales_loss = low_precision(params, task.model) == torch.float16
        self._optimiser = Optimiser(factors, params, scales_loss)
        # A CUDA graph overwrites its outputs, so gradients could not accumulate in one.
        cuda_graphs = self._device.type == "cuda" and params.gradient_accumulation == 1
        self._capture = Capture(task.model, cuda_graphs, self.emit)
        self._checkpoints = Checkpoints(self.folder, self.emit)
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
        self._resume()
        if not self.position.finished:
            self._prepare()
        self._gradients = Gradients(task, self._device, self._optimiser.scaler)

    @property
    def params(self) -> Params:
        return self.task.params

    @property
    def is_done(self) -> bool:
        position = self.position
        stopping = position.stop_reason is not None and position.steps > 0
        return stopping or position.finished or position.epochs >= self.params.num_epochs

    @property
    def seconds_left(self) -> float | None:
        epochs = self.params.num_epochs - self.position.epochs
        return self.clock.seconds_for(self.total_steps - self.position.steps, validations=epochs)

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

    def request_stop(self, reason: str = "a stop was requested") -> None:
        """`train` finishes after the current step. Safe from a callback or another thread."""
        self.position.stop_reason = self.position.stop_reason or reason

    def set(self, **values: float) -> None:
        """Change live parameters: all of them or, with a SettingsError, none."""
        checked = check_live(self.params.live, values)
        self.task.params = self.params.model_validate(self.params.model_dump() | checked)
        self.position.live_values |= checked
        if "learning_rate" in checked:
            self.position.rate_set_at = self.position.steps

    def recapture(self) -> None:
        self._capture.start()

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

    def save_checkpoint(self) -> None:
        if replicas.is_leader():
            content = serialise(
                copy_weights(self.task.model),
                work=self._work,
                position=asdict(self.position),
                parts={name: part.state_dict() for name, part in self._parts().items()},
            )
            self._checkpoints.write(content)
            self.emit(Checkpoint(step=self.position.steps))

    def _resume(self) -> None:
        if saved := self._checkpoints.read(self._work):
            apply_weights(self.task.model, saved["weights"], files.CHECKPOINT)
            position = Position(**saved["position"])
            self.set(**position.live_values)
            self.position = position
            for name, part in self._parts().items():
                if name in saved["parts"]:
                    part.load_state_dict(saved["parts"][name])
            news = "This run is finished, at" if position.finished else "Going on from"
            self.emit(Notice(message=f"{news} step {position.steps}."))

    def _parts(self) -> dict[str, Any]:
        """All that has a state to keep, by its class's name, which is so part of the format."""
        parts: dict[str, Any] = {}
        for part in (self._optimiser, self.average, self.clock, self._capture, *self._callbacks):
            name = type(part).__name__
            while name in parts:
                name += "+"
            parts[name] = part
        return parts

    def _prepare(self) -> None:
        if replicas.is_leader():
            self.task.prepare()
        replicas.gather(None)  # The others then find the leader's work in the cache.
        if not replicas.is_leader():
            self.task.prepare()
        self.task.model.train()
        if self.params.capture:
            self._capture.start()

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
