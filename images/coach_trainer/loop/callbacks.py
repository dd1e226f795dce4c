"""Callbacks, and those that every loop has. They run in every process, with the same values."""

import math
import time
from dataclasses import asdict
from typing import Any

from torch import Tensor

from coach_pipeline.contract.events import Epoch, Step
from coach_trainer.loop import replicas
from coach_trainer.loop.records import EpochRecord, History, StepRecord
from coach_trainer.loop.state import LoopState
from coach_trainer.loop.weights import copy_weights, write_weights


class Callback:
    def on_step(self, loop: LoopState, step: StepRecord) -> None: ...

    def on_epoch(self, loop: LoopState, epoch: EpochRecord) -> None: ...

    def on_finish(self, loop: LoopState, history: History) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep: numbers, text, tensors, and lists and dicts of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class LossHistory(Callback):
    def __init__(self) -> None:
        self.epochs: list[EpochRecord] = []

    def on_epoch(self, loop: LoopState, epoch: EpochRecord) -> None:
        self.epochs.append(epoch)

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": [asdict(epoch) for epoch in self.epochs]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epochs = [EpochRecord(**fields) for fields in state["epochs"]]


class BestWeights(Callback):
    def __init__(self) -> None:
        self.epoch, self._score = 0, -math.inf
        self._weights: dict[str, Tensor] = {}

    def on_epoch(self, loop: LoopState, epoch: EpochRecord) -> None:
        # Of equals, keep the one that has trained longer.
        if epoch.score >= self._score or not self.epoch:
            self.epoch, self._score = epoch.epoch, epoch.score
            with loop.average.applied():
                self._weights = copy_weights(loop.task.model)
            self._write(loop)

    def on_finish(self, loop: LoopState, history: History) -> None:
        self._write(loop)  # The files may be from an epoch that a crash undid.

    def _write(self, loop: LoopState) -> None:
        if replicas.is_leader():
            write_weights(loop.folder, self._weights)

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "score": self._score, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._score, self._weights = state["epoch"], state["score"], state["weights"]


class EarlyStopping(Callback):
    def __init__(self) -> None:
        self._score, self._waited = -math.inf, 0

    def on_epoch(self, loop: LoopState, epoch: EpochRecord) -> None:
        self._waited = 0 if epoch.score > self._score else self._waited + 1
        self._score = max(self._score, epoch.score)
        if 0 < loop.params.early_stop_patience <= self._waited and not loop.is_done:
            loop.request_stop(f"no better score in {self._waited} epochs")

    def state_dict(self) -> dict[str, Any]:
        return {"score": self._score, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._score, self._waited = state["score"], state["waited"]


class Reports(Callback):
    """Emits `step` and `epoch` events."""

    def __init__(self, best: BestWeights) -> None:
        self._best = best

    def on_step(self, loop: LoopState, step: StepRecord) -> None:
        interval = loop.params.log_interval
        shows_new_rate = loop.position.rate_set_at == step.step - 1
        if interval and (step.step % interval == 0 or shows_new_rate):
            loop.emit(
                Step(
                    **vars(step),
                    total_steps=loop.total_steps,
                    unit=loop.task.unit,
                    units_per_second=loop.clock.units_per_second,
                    seconds_left=loop.seconds_left,
                )
            )

    def on_epoch(self, loop: LoopState, epoch: EpochRecord) -> None:
        loop.emit(
            Epoch(
                epoch=epoch.epoch,
                total_epochs=loop.params.num_epochs,
                step=epoch.step,
                loss=epoch.loss,
                metrics=epoch.metrics,
                best=self._best.epoch == epoch.epoch,
            )
        )


class RegularCheckpoints(Callback):
    """After each epoch, and every `checkpoint_seconds` within one."""

    def __init__(self) -> None:
        self._saved_at = time.monotonic()

    def on_step(self, loop: LoopState, step: StepRecord) -> None:
        if time.monotonic() - self._saved_at >= loop.params.checkpoint_seconds:
            self._save(loop)

    def on_epoch(self, loop: LoopState, epoch: EpochRecord) -> None:
        self._save(loop)

    def _save(self, loop: LoopState) -> None:
        loop.save_checkpoint()
        self._saved_at = time.monotonic()
