"""The loop. All that is random follows from the seed and the step, so a resumed run is exact."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from coach_pipeline.contract import events
from coach_pipeline.contract.commands import LiveCommand, check_live
from coach_pipeline.contract.migrations import batches_per_step, kept_work
from coach_pipeline.contract.params import Params, essential
from coach_runtime import files
from coach_runtime.errors import SettingsError, TrainingError
from coach_trainer.host import Stopped
from coach_trainer.loop import replicas
from coach_trainer.loop.clock import Clock
from coach_trainer.loop.optimiser import (
    Capture,
    MovingAverage,
    Optimiser,
    learning_rate,
    seed_everything,
)
from coach_trainer.loop.steering import Steering
from coach_trainer.loop.task import EpochRecord, History, Snapshot, StepRecord, TrainingTask
from coach_trainer.loop.weights import Checkpoints, apply_weights, copy_weights, write_weights

# Stored checkpoints use these names, so a callback whose class has one is kept under another.
_RESERVED_PARTS = ("LossHistory", "BestWeights", "EarlyStopping", "Reports", "RegularCheckpoints")


class Callback:
    """Its methods run in every process, with the same values."""

    def on_step(self, loop: "Loop", step: StepRecord) -> None: ...

    def on_epoch(self, loop: "Loop", epoch: EpochRecord) -> None: ...

    def on_finish(self, loop: "Loop", history: History) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint keeps: numbers, text, tensors, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass
class Position:
    """The loop's own part of a checkpoint. Random state follows from the seed and `steps`."""

    steps: int = 0
    epochs: int = 0
    steps_in_epoch: int = 0
    epoch_loss_sum: float = 0.0
    epoch_seconds: float = 0.0
    epoch_examples: int = 0
    stop_reason: str | None = None
    finished: bool = False
    live_values: dict[str, Any] = field(default_factory=dict)
    rate_set_at: int | None = None  # The step from which a live learning rate decays.
    skipped_steps: int = 0  # Those of `steps` that were left out to keep to a time limit.


@dataclass(frozen=True)
class _Best:
    """The best epoch so far, and its weights, which model.pt holds too."""

    epoch: int
    score: float
    weights: dict[str, torch.Tensor]


class Loop:
    def __init__(
        self,
        task: TrainingTask,
        folder: str | os.PathLike[str],
        *,
        callbacks: Sequence[Callback] = (),
        metrics: Mapping[str, Callable[[TrainingTask], float]] | None = None,
        emit: events.Listener = events.ignore,
        data_id: str = "",
        interrupted: Callable[[], bool] = lambda: False,
    ) -> None:
        """Go on from a checkpoint in `folder` if there is one, then prepare the task."""
        params = task.params
        examples = len(task.example_names)
        weights = [weight for weight in task.model.parameters() if weight.requires_grad]
        if not (weights and examples):
            raise TrainingError("There is nothing to train. Give the task examples and weights.")
        self.task = task
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.emit = emit if replicas.is_leader() else events.ignore
        self._callbacks = callbacks
        self._metrics = metrics or {}
        self._device = weights[0].device
        self._work = essential(params.model_dump(mode="json")) | {
            "the dataset": data_id,
            "the number of examples": examples,
        }
        self._checkpoints = Checkpoints(self.folder, self.emit)
        saved = self._checkpoints.read(self._work)
        if saved:
            self._work |= kept_work(saved["work"])
        batches = batches_per_step(self._work)
        self._step_size = params.batch_size * batches
        self.steps_per_epoch = math.ceil(examples / self._step_size)
        self.total_steps = self.steps_per_epoch * params.num_epochs

        self.position = Position()
        self.steering = Steering(self.folder, self.emit, interrupted)
        self._order: list[int] = []
        self._epochs: list[EpochRecord] = []
        self._clock = Clock(self._device)
        self._optimiser = Optimiser(task, self._device, self._diverged)
        self._average = MovingAverage(weights, params.moving_average)
        # A CUDA graph overwrites its outputs, so gradients could not accumulate in one.
        cuda_graphs = self._device.type == "cuda" and batches <= replicas.count()
        self._capture = Capture(task.model, cuda_graphs, self.emit)
        self._best = _Best(0, -math.inf, {})

        if saved:
            self._resume(saved)
        if not self.position.finished:
            self._prepare()
        self._optimiser.share_among_processes()

    @property
    def params(self) -> Params:
        return self.task.params

    @property
    def is_done(self) -> bool:
        position = self.position
        stopping = position.stop_reason is not None and position.steps > 0
        return stopping or position.finished or position.epochs >= self.params.num_epochs

    def train(self) -> History:
        try:
            while not self.is_done:
                self.train_epoch()
            return self.finish()
        except Stopped:
            self.save_checkpoint()
            raise

    def train_epoch(self) -> EpochRecord:
        """Train for the rest of this epoch, or until a stop, and validate."""
        while self.position.steps_in_epoch < self.steps_per_epoch:
            self.train_step()
            if self.is_done:
                break
        return self._end_epoch()

    def train_step(self) -> StepRecord:
        """Take one optimiser step, on the next examples."""
        position = self.position
        if position.steps_in_epoch == self.steps_per_epoch:
            self._end_epoch()
        if position.finished or position.epochs >= self.params.num_epochs:
            raise TrainingError("This run is finished. Start another in a new folder.")
        examples = self._examples_at(position.steps_in_epoch)
        self._optimiser.expect(self._examples_at(position.steps_in_epoch + 1), position.epochs)
        rate = learning_rate(self.params, position.steps, self.total_steps, position.rate_set_at)
        with self._clock.step(len(examples) * self.task.units_per_example):
            terms = self._optimiser.step(examples, position.epochs, position.steps, rate)
            self._average.update(position.steps)

        loss = sum(terms.values())
        position.steps += 1
        position.steps_in_epoch += 1
        position.epoch_loss_sum += loss * len(examples)
        position.epoch_examples += len(examples)
        position.epoch_seconds += self._clock.recent[-1]
        if self.task.max_seconds:
            self._keep_to(self.task.max_seconds)

        record = StepRecord(position.steps, position.epochs + 1, loss, terms, rate)
        self._report_step(record)
        for callback in self._callbacks:
            callback.on_step(self, record)
        self._obey_commands()
        if time.monotonic() - self._checkpoints.saved_at >= self.params.checkpoint_seconds:
            self.save_checkpoint()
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
        # The files may be from an epoch that a crash undid.
        write_weights(self.folder, self._best.weights)
        best = self._epochs[self._best.epoch - 1]
        history = History(self._epochs, best, self.position.stop_reason)
        for callback in self._callbacks:
            callback.on_finish(self, history)
        self.position.finished = True
        self.save_checkpoint()
        return history

    def request_stop(self, reason: str = "a stop was requested") -> None:
        """Make `train` finish after the current step. Safe from a callback or another thread."""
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

    def save_checkpoint(self) -> None:
        if not replicas.is_leader():
            return
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        parts["LossHistory"] = {"epochs": [asdict(epoch) for epoch in self._epochs]}
        parts["BestWeights"] = vars(self._best)
        weights = copy_weights(self.task.model)
        self._checkpoints.write(
            weights, work=self._work, position=asdict(self.position), parts=parts
        )
        self.emit(events.Checkpoint(step=self.position.steps))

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
            seconds_left=self._seconds_left(),
            **self._clock.statistics(),
        )

    def _resume(self, saved: dict[str, Any]) -> None:
        apply_weights(self.task.model, saved["weights"], files.CHECKPOINT)
        position = Position(**saved["position"])
        self.set(**position.live_values)
        self.position = position
        self._epochs = [EpochRecord(**one) for one in saved["parts"]["LossHistory"]["epochs"]]
        self._best = _Best(**saved["parts"]["BestWeights"])
        for name, part in self._parts().items():
            if name in saved["parts"]:
                part.load_state_dict(saved["parts"][name])
        news = "This run is finished, at" if position.finished else "Going on from"
        self.emit(events.Notice(message=f"{news} step {position.steps}."))

    def _parts(self) -> dict[str, Any]:
        """Return all that has a state to keep, by its class's name, which is part of the format."""
        own = self._optimiser, self._average, self._clock, self._capture, self.steering
        parts: dict[str, Any] = {}
        for part in (*own, *self._callbacks):
            name = type(part).__name__
            while name in parts or name in _RESERVED_PARTS:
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

    def _keep_to(self, seconds: float) -> None:
        """Skip steps, so that the rate has fully decayed when the time is up."""
        position = self.position
        spent = replicas.leaders(self._clock.seconds) / seconds
        behind = math.floor(spent * self.total_steps) - position.steps
        skipped = min(max(behind, 0), self.steps_per_epoch - position.steps_in_epoch)
        position.steps += skipped
        position.steps_in_epoch += skipped
        position.skipped_steps += skipped
        if spent >= 1 and position.steps < self.total_steps:
            self.request_stop("the time limit was reached")

    def _seconds_left(self) -> float | None:
        epochs = self.params.num_epochs - self.position.epochs
        left = self._clock.seconds_for(self.total_steps - self.position.steps, validations=epochs)
        if left is None or self.task.max_seconds is None:
            return left
        return min(left, max(self.task.max_seconds - self._clock.seconds, 0))

    def _report_step(self, step: StepRecord) -> None:
        interval = self.params.log_interval
        shows_new_rate = self.position.rate_set_at == step.step - 1
        if interval and (step.step % interval == 0 or shows_new_rate):
            event = events.Step(
                **vars(step),
                total_steps=self.total_steps,
                unit=self.task.unit,
                units_per_second=self._clock.units_per_second,
                seconds_left=self._seconds_left(),
            )
            self.emit(event)

    def _end_epoch(self) -> EpochRecord:
        position = self.position
        with self._clock.validation():
            metrics = replicas.leaders(self._validate() if replicas.is_leader() else {})
        units = position.epoch_examples * self.task.units_per_example
        record = EpochRecord(
            epoch=position.epochs + 1,
            step=position.steps,
            loss=position.epoch_loss_sum / position.epoch_examples,
            metrics=metrics,
            seconds=position.epoch_seconds,
            units_per_second=units / position.epoch_seconds,
        )
        position.epochs += 1
        position.steps_in_epoch = position.epoch_examples = 0
        position.epoch_loss_sum = position.epoch_seconds = 0.0
        self._order = []
        self._epochs.append(record)

        # Of equals, keep the one that has trained longer.
        is_best = record.score >= self._best.score
        if is_best:
            with self._average.applied():
                self._best = _Best(record.epoch, record.score, copy_weights(self.task.model))
            write_weights(self.folder, self._best.weights)
        self._stop_if_stalled()
        event = events.Epoch(
            epoch=record.epoch,
            total_epochs=self.params.num_epochs,
            step=record.step,
            loss=record.loss,
            metrics=metrics,
            best=is_best,
        )
        self.emit(event)
        for callback in self._callbacks:
            callback.on_epoch(self, record)
        self._obey_commands()
        self.save_checkpoint()
        return record

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        seed_everything(self._device, self.params.seed)
        self.task.model.eval()
        with self._average.applied():
            metrics = self.task.validate() | {n: f(self.task) for n, f in self._metrics.items()}
        self.task.model.train()
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise self._diverged(f"metric {name}")
        return {name: float(value) for name, value in metrics.items()}

    def _stop_if_stalled(self) -> None:
        first_best = max(self._epochs, key=lambda epoch: epoch.score)
        waited = self.position.epochs - first_best.epoch
        if 0 < self.params.early_stop_patience <= waited and not self.is_done:
            self.request_stop(f"no better score in {waited} epochs")

    def _obey_commands(self) -> None:
        for command in self.steering.commands():
            step = self.position.steps
            accepted = True
            try:
                message = self._obey(command)
            except SettingsError as error:
                accepted = False
                message = str(error)
            if accepted:
                self.steering.record(command, step)
                self.save_checkpoint()  # So that a crash neither undoes nor repeats a command.
            fields = command.model_dump(exclude={"version"})
            self.emit(events.Controlled(**fields, accepted=accepted, message=message, step=step))

    def _obey(self, command: LiveCommand) -> str:
        """Do what the command says, and return the answer to it."""
        where = f"step {self.position.steps}"
        match command.action:
            case "pause":
                self.steering.paused = True
                return f"Paused after {where}."
            case "resume":
                self.steering.paused = False
                return f"Going on from {where}."
            case "stop":
                self.steering.paused = False
                self.request_stop()
                return f"Stopping after {where}. The best weights so far will be used."
            case "checkpoint":
                return f"Saved a checkpoint at {where}."
            case "recapture":
                self.recapture()
                return f"Capturing the step again after {where}."
            case "set":
                self.set(**command.values)
                values = ", ".join(f"{name}={value:g}" for name, value in command.values.items())
                return f"Set {values} after {where}."
        raise SettingsError(f"This trainer has no command {command.action!r}.")

    def _diverged(self, what: str, examples: Sequence[int] = ()) -> TrainingError:
        names = ", ".join(self.task.example_names[index] for index in examples)
        step = self.position.steps
        where = f"at step {step + 1}, on {names}" if names else f"after step {step}"
        kept = f" The best weights so far are in {files.WEIGHTS}." if self._best.epoch else ""
        return TrainingError(
            f"The {what} became NaN or infinite {where}. "
            f"Lower learning_rate (now {self.params.learning_rate:g}).{kept}"
        )
