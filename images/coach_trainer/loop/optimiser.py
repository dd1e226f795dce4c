"""Optimisers and schedules.

With them, the rest of a step: its gradients, its compiled passes and the weights' moving average.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from coach_pipeline.contract.events import Listener, Warned
from coach_pipeline.contract.params import Params
from coach_trainer.loop import replicas
from coach_trainer.loop.muon import Muon
from coach_trainer.loop.task import MethodModule, TrainingTask
from coach_trainer.precision import autocast, low_precision

# Takes what became NaN or infinite, and on which examples. Returns the error to raise.
Diverged = Callable[[str, Sequence[int]], Exception]


class Optimiser:
    """Runs a step's batches, over all the processes, and updates the weights."""

    def __init__(self, task: TrainingTask, device: torch.device, diverged: Diverged) -> None:
        self._task = task
        self._device = device
        self._diverged = diverged
        self._dtype = low_precision(task.params, task.model, task.is_convolutional)
        self._scaler = torch.GradScaler(device.type, enabled=self._dtype == torch.float16)
        self._shared: DistributedDataParallel | None = None
        named = task.model.named_parameters()
        factors = {w: task.rate_factor(name) for name, w in named if w.requires_grad}
        self._weights = list(factors)
        groups = [
            {
                "params": [w for w in factors if (factors[w], w.ndim > 1) == (factor, decays)],
                "decays": decays,
                "factor": factor,
            }
            for factor in dict.fromkeys(factors.values())
            for decays in (True, False)
        ]
        self._torch = _torch_optimiser(groups, task.params, self._dtype)

    def share_among_processes(self) -> None:
        if replicas.count() > 1:
            losses = MethodModule(self._task.model, self._task.losses)
            # A batch need not use every weight: one without masks skips the mask decoder.
            self._shared = DistributedDataParallel(losses, find_unused_parameters=True)

    def expect(self, examples: Sequence[int], epoch: int) -> None:
        batches = self._batches(examples)[replicas.rank() :: replicas.count()]
        self._task.expect([example for batch in batches for example in batch], epoch)

    def step(self, examples: Sequence[int], epoch: int, step: int, rate: float) -> dict[str, float]:
        """Return the loss's terms, or raise with no weight changed if they are not finite."""
        terms = self._accumulate(examples, epoch, step)
        params = self._task.params
        for group in self._torch.param_groups:
            group["lr"] = rate * group.get("factor", 1)
            group["weight_decay"] = params.weight_decay if group["decays"] else 0.0
        self._scaler.unscale_(self._torch)
        norm = torch.nn.utils.clip_grad_norm_(self._weights, params.max_grad_norm or math.inf)
        # With loss scaling an overflow is routine, and the scaler skips the step.
        if not (self._scaler.is_enabled() or norm.isfinite()):
            self._torch.zero_grad()
            raise self._diverged("gradient", examples)
        self._scaler.step(self._torch)
        self._scaler.update()
        self._torch.zero_grad()
        return terms

    def state_dict(self) -> dict[str, Any]:
        return {"optimiser": self._torch.state_dict(), "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._torch.load_state_dict(state["optimiser"])
        if state["scaler"]:  # Empty if it was saved on a device that needed none.
            self._scaler.load_state_dict(state["scaler"])

    def _batches(self, examples: Sequence[int]) -> list[Sequence[int]]:
        size = self._task.params.batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def _accumulate(self, examples: Sequence[int], epoch: int, step: int) -> dict[str, float]:
        """Add up the gradients. No result depends on which process takes which batch."""
        shared = self._shared
        batches = self._batches(examples)
        mine = range(replicas.rank(), len(batches), replicas.count())
        results = []
        buffers = list(self._task.model.buffers()) if len(mine) > 1 else []
        after_first: list[Tensor] = []
        # An epoch's last step can leave a process no batch, and it must still take part.
        for number in mine or [0]:
            batch = batches[number]
            share = len(batch) / len(examples) if mine else 0.0
            seed_everything(self._device, self._task.params.seed, step, number)
            with shared.no_sync() if shared and number in mine[:-1] else nullcontext():
                with autocast(self._device, self._dtype):
                    losses = (shared or self._task.losses)(batch, epoch)
                values = torch.stack(list(losses.values())) * share
                self._scaler.scale(values.sum() * replicas.count()).backward()  # They are averaged.
            results.append((batch, dict(zip(losses, values.tolist(), strict=True))))
            after_first = after_first or [buffer.clone() for buffer in buffers]
        # Batch norm's statistics follow the step's first batch, which is always the leader's.
        _copy(after_first, buffers)

        terms: dict[str, float] = {}
        for batch, of_batch in chain.from_iterable(replicas.gather(results)):
            if not math.isfinite(sum(of_batch.values())):
                raise self._diverged("loss", batch)
            terms |= {name: terms.get(name, 0.0) + value for name, value in of_batch.items()}
        return terms


def _torch_optimiser(
    groups: list[dict[str, Any]], params: Params, dtype: torch.dtype | None
) -> torch.optim.Optimizer:
    if params.optimizer == "sgd":
        nesterov = params.nesterov and params.momentum > 0
        return torch.optim.SGD(groups, momentum=params.momentum, nesterov=nesterov)
    betas = params.momentum, params.beta2
    options: dict[str, Any] = {"betas": betas, "eps": params.epsilon, "fused": True}
    if params.optimizer == "muon":  # A gradient can be too small for fp16.
        return Muon(groups, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32, **options)
    kind = torch.optim.AdamW if params.optimizer == "adamw" else torch.optim.Adam
    return kind(groups, **options)


def learning_rate(params: Params, steps_done: int, total_steps: int, set_at: int | None) -> float:
    """Return the step's rate. One that was set live holds at once, and decays from there."""
    peak_at = round(params.warmup_fraction * total_steps) if set_at is None else set_at
    if steps_done < peak_at:
        return params.learning_rate * (steps_done + 1) / peak_at
    done = (steps_done - peak_at) / (total_steps - peak_at)
    shapes = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1}
    return params.learning_rate * shapes[params.schedule]


def seed_everything(device: torch.device, *keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class MovingAverage:
    """An exponential moving average of the weights. With no decay, it does nothing."""

    def __init__(self, weights: Sequence[Tensor], decay: float | None) -> None:
        self._weights = weights if decay else []
        self._decay = decay or 0.0
        self._averages = [weight.detach().clone() for weight in self._weights]

    @torch.no_grad()
    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))  # Forgets the untrained start quickly.
        for average, weight in zip(self._averages, self._weights, strict=True):
            average.lerp_(weight, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the model, for the length of the block."""
        own = [weight.detach().clone() for weight in self._weights]
        _copy(self._averages, self._weights)
        try:
            yield
        finally:
            _copy(own, self._weights)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _copy(state["averages"], self._averages)


@torch.no_grad()
def _copy(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


class Capture:
    """Compiles the model's training passes, and goes on eagerly where that fails.

    It takes only `model.forward` and its backward pass: loading and matching differ at every step.
    """

    def __init__(self, model: nn.Module, cuda_graphs: bool, emit: Listener) -> None:
        self._model = model
        self._eager = model.forward
        self._emit = emit
        self._mode = "reduce-overhead" if cuda_graphs else None
        self._compiled: Callable[..., Any] | None = None
        self.is_captured = False  # True once a compiled pass has really run.
        self.failures = 0
        self.last_failure: str | None = None

    def start(self) -> None:
        """Compile afresh, at the next step."""
        torch.compiler.reset()
        self._compiled = None
        self.is_captured = False
        self._model.forward = self._forward

    def end(self) -> None:
        self._model.forward = self._eager

    def state_dict(self) -> dict[str, Any]:
        return {"failures": self.failures, "last_failure": self.last_failure}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.failures = state["failures"]
        self.last_failure = state["last_failure"]

    def _forward(self, *arguments: Any, **keywords: Any) -> Any:
        if not self._model.training:
            return self._eager(*arguments, **keywords)
        try:
            self._compiled = self._compiled or self._compile()
            output = self._compiled(*arguments, **keywords)
            self.is_captured = True
        except Exception as error:
            self.end()
            output = self._eager(*arguments, **keywords)  # Raises if the fault is the model's.
            self._report(error)
        return output

    def _compile(self) -> Callable[..., Any]:
        from torch._functorch import config

        # Otherwise the backward pass compiles at its first call, too late to fall back.
        config.force_non_lazy_backward_lowering = True
        return torch.compile(self._eager, mode=self._mode)

    def _report(self, error: Exception) -> None:
        self.is_captured = False
        self.failures += 1
        self.last_failure = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
        message = f"Capture failed ({self.failures} so far), so steps run eagerly. "
        self._emit(Warned(message=message + self.last_failure))
