"""The loop. All that is random follows from the seed and the step, so a resumed run is exact."""

import math
import resource
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch

from coach_pipeline.contract import job as files
from coach_pipeline.contract.errors import TrainingError
from coach_pipeline.contract.events import Checkpoint, Epoch, Notice, Step
from coach_pipeline.contract.params import Params
from coach_trainer.lifeline import Stopped
from coach_trainer.loop.optimiser import adamw, autocast, learning_rate, needs_loss_scaling
from coach_trainer.loop.task import Task
from coach_trainer.loop.weights import load_weights, save_weights, trainable
from coach_trainer.session import Session


@dataclass
class State:
    """Where training stands. It is saved with each checkpoint."""

    steps: int = 0
    epochs: int = 0
    epoch_loss_sum: float = 0.0
    last_epoch_loss: float = 0.0
    best_epoch: int = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    epochs_without_gain: int = 0
    examples: int = 0
    step_seconds: float = 0.0


class Loop:
    def __init__(self, task: Task, params: Params, session: Session) -> None:
        self.task, self.params, self.session = task, params, session
        self.state = State()
        self.optimiser = adamw(task.model, params)
        self.scaler = torch.GradScaler(
            session.device.type, enabled=needs_loss_scaling(params, session.device)
        )
        self.examples_per_step = params.batch_size * params.gradient_accumulation
        self.steps_per_epoch = math.ceil(len(task.example_names) / self.examples_per_step)
        self.total_steps = self.steps_per_epoch * params.num_epochs

    def train(self) -> dict[str, Any]:
        self._resume()
        self.task.prepare()
        with self.session.lifeline.unsaved_work():
            try:
                while self.state.epochs < self.params.num_epochs and not self._out_of_patience():
                    self._train_epoch()
                    self._validate()
                    self._save_checkpoint()
            except Stopped:
                self._save_checkpoint()
                raise
        self.session.announce(files.WEIGHTS)
        self.session.announce(files.CHECKPOINT)
        return self._results()

    def _train_epoch(self) -> None:
        self.task.model.train()
        shuffler = np.random.default_rng([self.params.seed, self.state.epochs])
        order = shuffler.permutation(len(self.task.example_names)).tolist()
        steps_done = self.state.steps - self.state.epochs * self.steps_per_epoch
        for start in range(steps_done * self.examples_per_step, len(order), self.examples_per_step):
            self.session.lifeline.check()
            self._train_step(order[start : start + self.examples_per_step])

    def _train_step(self, examples: Sequence[int]) -> None:
        state, params = self.state, self.params
        began = time.perf_counter()
        torch.manual_seed(
            int(np.random.SeedSequence([params.seed, state.steps]).generate_state(1)[0])
        )
        rate = learning_rate(params, state.steps, self.total_steps)
        for group in self.optimiser.param_groups:
            group["lr"] = rate

        terms: dict[str, float] = {}
        for start in range(0, len(examples), params.batch_size):
            batch = examples[start : start + params.batch_size]
            share = len(batch) / len(examples)
            with autocast(params, self.session.device):
                losses = self.task.losses(batch, state.epochs)
            values = torch.stack(list(losses.values())) * share
            if not values.isfinite().all():
                self._diverged("loss", batch)
            self.scaler.scale(values.sum()).backward()
            for name, value in zip(losses, values.tolist(), strict=True):
                terms[name] = terms.get(name, 0.0) + value

        self.scaler.unscale_(self.optimiser)
        weights = trainable(self.task.model).values()
        norm = torch.nn.utils.clip_grad_norm_(weights, params.max_grad_norm)
        # With loss scaling an overflow is routine, and the scaler skips the step.
        if not norm.isfinite() and not self.scaler.is_enabled():
            self._diverged("gradient", examples)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()

        loss = sum(terms.values())
        state.steps += 1
        state.epoch_loss_sum += loss
        state.examples += len(examples)
        state.step_seconds += time.perf_counter() - began
        self.session.emit(
            Step(
                step=state.steps,
                total_steps=self.total_steps,
                epoch=state.epochs + 1,
                loss=loss,
                learning_rate=rate,
                terms=terms,
            )
        )

    def _diverged(self, what: str, examples: Sequence[int]) -> NoReturn:
        names = ", ".join(self.task.example_names[index] for index in examples)
        kept = f" The best weights so far are in {files.WEIGHTS}." if self.state.best_epoch else ""
        raise TrainingError(
            f"The {what} became NaN or infinite at step {self.state.steps + 1}, on {names}. "
            f"Lower learning_rate (now {self.params.learning_rate:g}).{kept}"
        )

    def _validate(self) -> None:
        state = self.state
        self.task.model.eval()
        with torch.no_grad():
            metrics = self.task.validate()
        score = next(iter(metrics.values()))
        best_score = next(iter(state.best_metrics.values()), -math.inf)
        state.epochs += 1
        state.epochs_without_gain = 0 if score > best_score else state.epochs_without_gain + 1
        state.last_epoch_loss = state.epoch_loss_sum / self.steps_per_epoch
        state.epoch_loss_sum = 0.0
        if score >= best_score:  # Of equals, keep the one that has trained longer.
            state.best_epoch, state.best_metrics = state.epochs, metrics
            save_weights(self.task.model, self.session.run / files.WEIGHTS)
        self.session.emit(
            Epoch(
                epoch=state.epochs,
                total_epochs=self.params.num_epochs,
                step=state.steps,
                loss=state.last_epoch_loss,
                metrics=metrics,
                best=state.best_epoch == state.epochs,
            )
        )

    def _out_of_patience(self) -> bool:
        return 0 < self.params.early_stop_patience <= self.state.epochs_without_gain

    def _save_checkpoint(self) -> None:
        save_weights(
            self.task.model,
            self.session.run / files.CHECKPOINT,
            optimiser=self.optimiser.state_dict(),
            scaler=self.scaler.state_dict(),
            state=asdict(self.state),
        )
        self.session.emit(Checkpoint(step=self.state.steps))

    def _resume(self) -> None:
        path = self.session.run / files.CHECKPOINT
        if path.exists():
            saved = load_weights(self.task.model, path)
            self.optimiser.load_state_dict(saved["optimiser"])
            self.scaler.load_state_dict(saved["scaler"])
            self.state = State(**saved["state"])
            self.session.emit(Notice(message=f"Going on from step {self.state.steps}."))

    def _results(self) -> dict[str, Any]:
        state = self.state
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        results = {
            **{f"best_{name}": value for name, value in state.best_metrics.items()},
            "best_epoch": state.best_epoch,
            "epochs": state.epochs,
            "stopped_early": state.epochs < self.params.num_epochs,
            "steps": state.steps,
            "final_loss": state.last_epoch_loss,
            "examples_per_second": state.examples / state.step_seconds,
            "trained_parameters": sum(w.numel() for w in trainable(self.task.model).values()),
            "peak_memory_gb": peak * (1 if sys.platform == "darwin" else 1024) / 1e9,
        }
        if self.session.device.type == "cuda":
            results["peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
        return results
