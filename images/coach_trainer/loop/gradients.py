"""One step's forward and backward passes, over its batches and the processes."""

import math
import random
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from coach_trainer.loop import replicas
from coach_trainer.loop.precision import autocast, low_precision
from coach_trainer.loop.task import TrainingTask


class NotFinite(Exception):
    def __init__(self, what: str, examples: Sequence[int]) -> None:
        self.what, self.examples = what, examples


def seed_everything(device: torch.device, *keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


class _Losses(nn.Module):
    """DistributedDataParallel must see the whole loss as one module's forward pass."""

    def __init__(self, task: TrainingTask) -> None:
        super().__init__()
        self.model, self.losses = task.model, task.losses

    def forward(self, examples: Sequence[int], epoch: int) -> dict[str, Tensor]:
        return self.losses(examples, epoch)


class Gradients:
    def __init__(self, task: TrainingTask, device: torch.device, scaler: torch.GradScaler) -> None:
        self._task, self._device, self._scaler = task, device, scaler
        self._dtype = low_precision(task.params, task.model)
        self._shared = None
        if replicas.count() > 1:
            # A batch need not use every weight: one without masks skips the mask decoder.
            self._shared = DistributedDataParallel(_Losses(task), find_unused_parameters=True)

    def expect(self, examples: Sequence[int], epoch: int) -> None:
        batches = self._batches(examples)[replicas.rank() :: replicas.count()]
        self._task.expect([example for batch in batches for example in batch], epoch)

    def _batches(self, examples: Sequence[int]) -> list[Sequence[int]]:
        size = self._task.params.batch_size
        return [examples[start : start + size] for start in range(0, len(examples), size)]

    def accumulate(self, examples: Sequence[int], epoch: int, step: int) -> dict[str, float]:
        """Returns the loss's terms. No result depends on which process takes which batch."""
        params, shared, processes = self._task.params, self._shared, replicas.count()
        batches = self._batches(examples)
        mine = range(replicas.rank(), len(batches), processes)
        results = []
        # An epoch's last step can leave a process no batch, and it must still take part.
        for number in mine or [0]:
            batch = batches[number]
            share = len(batch) / len(examples) if mine else 0.0
            seed_everything(self._device, params.seed, step, number)
            with shared.no_sync() if shared and number in mine[:-1] else nullcontext():
                with autocast(self._device, self._dtype):
                    losses = (shared or self._task.losses)(batch, epoch)
                values = torch.stack(list(losses.values())) * share
                self._scaler.scale(values.sum() * processes).backward()  # They are averaged.
            results.append((batch, dict(zip(losses, values.tolist(), strict=True))))

        terms: dict[str, float] = {}
        for batch, of_batch in (result for each in replicas.gather(results) for result in each):
            if not math.isfinite(sum(of_batch.values())):
                raise NotFinite("loss", batch)
            terms |= {name: terms.get(name, 0.0) + value for name, value in of_batch.items()}
        return terms
