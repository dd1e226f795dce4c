"""Times the steps alone, so that validation, checkpoints and pauses never lower a throughput."""

import resource
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

RECENT_STEPS = 10_000  # The median and p95 are of these, so that memory stays flat.


@dataclass
class _Totals:
    steps: int = 0
    units: float = 0.0
    seconds: float = 0.0
    gpu_seconds: float = 0.0
    validation_seconds: float = 0.0  # Of the last one.
    earlier_validation_seconds: float = 0.0


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._totals = _Totals()
        self.recent: deque[float] = deque(maxlen=RECENT_STEPS)

    @contextmanager
    def step(self, units: float) -> Iterator[None]:
        began = time.perf_counter()
        start = _cuda_event() if self._on_gpu else None
        yield
        if start:
            end = _cuda_event()
            end.synchronize()
            self._totals.gpu_seconds += start.elapsed_time(end) / 1000
        self.recent.append(time.perf_counter() - began)
        self._totals.steps += 1
        self._totals.units += units
        self._totals.seconds += self.recent[-1]

    @contextmanager
    def validation(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._totals.earlier_validation_seconds += self._totals.validation_seconds
        self._totals.validation_seconds = time.perf_counter() - began

    @property
    def seconds(self) -> float:
        """The time in steps and validations, with one more validation allowed for."""
        totals = self._totals
        return totals.seconds + totals.earlier_validation_seconds + 2 * totals.validation_seconds

    @property
    def units_per_second(self) -> float | None:
        return self._totals.units / self._totals.seconds if self._totals.steps else None

    def seconds_for(self, steps: int, validations: int) -> float | None:
        totals = self._totals
        if not totals.steps:
            return None
        return steps * totals.seconds / totals.steps + validations * totals.validation_seconds

    def statistics(self) -> dict[str, Any]:
        on_gpu = self._on_gpu
        median, p95 = np.percentile(self.recent, [50, 95]).tolist() if self.recent else (None, None)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "units_per_second": self.units_per_second,
            "step_seconds_mean": self.seconds_for(steps=1, validations=0),
            "step_seconds_median": median,
            "step_seconds_p95": p95,
            "gpu_seconds": self._totals.gpu_seconds if on_gpu else None,
            "peak_memory_gb": peak * (1 if sys.platform == "darwin" else 1024) / 1e9,
            "peak_gpu_memory_gb": torch.cuda.max_memory_allocated() / 1e9 if on_gpu else None,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"totals": asdict(self._totals), "recent": torch.tensor(self.recent)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals = _Totals(**state["totals"])
        self.recent.extend(state["recent"].tolist())


def _cuda_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
