"""Where training stands: all that a callback may read or change, and that a checkpoint keeps."""

import math
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from coach_pipeline.contract.commands import check_live
from coach_pipeline.contract.events import Checkpoint, Event, Notice
from coach_pipeline.contract.params import Params, essential
from coach_runtime import files
from coach_runtime.errors import TrainingError
from coach_trainer.loop import replicas
from coach_trainer.loop.average import MovingAverage
from coach_trainer.loop.capture import Capture
from coach_trainer.loop.checkpoints import Checkpoints
from coach_trainer.loop.clock import Clock
from coach_trainer.loop.optimiser import Optimiser
from coach_trainer.loop.precision import low_precision
from coach_trainer.loop.records import Position
from coach_trainer.loop.task import TrainingTask
from coach_trainer.loop.weights import apply_weights, copy_weights, serialise


class LoopState:
    def __init__(
        self, task: TrainingTask, folder: Path, emit: Callable[[Event], None], data_id: str
    ) -> None:
        self.task, self.folder = task, folder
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
        self._stateful: list[Any] = []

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
        left = self.clock.seconds_for(self.total_steps - self.position.steps, validations=epochs)
        if left is None or self.task.max_seconds is None:
            return left
        return min(left, max(self.task.max_seconds - self.clock.seconds, 0))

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
        for part in (self._optimiser, self.average, self.clock, self._capture, *self._stateful):
            name = type(part).__name__
            while name in parts:
                name += "+"
            parts[name] = part
        return parts
