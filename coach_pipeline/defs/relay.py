"""Passes a trainer's events on to Dagster, at a rate that no run's length can raise."""

import time
from collections import Counter
from logging import INFO, WARNING
from statistics import fmean

import dagster as dg

from coach_pipeline.contract.events import (
    Controlled,
    Epoch,
    Event,
    Listener,
    Log,
    Notice,
    Progress,
    Started,
    Step,
    Warned,
    ignore,
)
from coach_pipeline.defs.metadata import observe, rounded, svg_metadata
from coach_pipeline.reporting.plots import Curves
from coach_pipeline.reporting.summary import describe, show

# The UI plots an asset's last 100 events, and each costs about 10 ms to store.
STEP_OBSERVATIONS = 50
EPOCH_OBSERVATIONS = 25
MAX_LINES = 200  # Of each kind of text.


class Relay:
    """Turns a training's steps and epochs into observations, and hands every event on."""

    def __init__(self, context: dg.AssetExecutionContext, emit: Listener = ignore) -> None:
        self._context = context
        self._emit = emit
        self._losses: list[float] = []  # Since the last observation.
        self._last_step = 0  # `log_interval` leaves gaps.
        self._curves = Curves()

    def __call__(self, event: Event) -> None:
        self._curves.add(event)
        if isinstance(event, Step):
            self._step(event)
        elif isinstance(event, Epoch):
            self._epoch(event)
        self._emit(event)

    def _step(self, step: Step) -> None:
        self._losses.append(step.loss)
        before = self._last_step
        self._last_step = step.step
        if not before or _crosses(before, step.step, step.total_steps, STEP_OBSERVATIONS):
            loss = fmean(self._losses)
            self._losses.clear()
            line = f"Step {step.step}/{step.total_steps}: {describe(step, loss)}"
            self._context.log.info(f"{line}  {self._curves.sparkline()}")
            # Dagster's own plots do not refresh, but a run's events do. This is a few kilobytes.
            curve = svg_metadata(self._curves.svg(), "curves")
            live = {"live_loss": loss, "live_learning_rate": step.learning_rate}
            observe(self._context, rounded({"step": step.step, **live, "live_curve": curve}))

    def _epoch(self, epoch: Epoch) -> None:
        if _crosses(epoch.epoch - 1, epoch.epoch, epoch.total_epochs, EPOCH_OBSERVATIONS):
            scores = ", ".join(f"{name} {show(value)}" for name, value in epoch.metrics.items())
            best = " (best so far)" if epoch.best else ""
            count = f"{epoch.epoch}/{epoch.total_epochs}"
            self._context.log.info(f"Epoch {count}: loss {epoch.loss:.3f}, {scores}{best}")
            live = {f"live_{name}": value for name, value in epoch.metrics.items()}
            observe(self._context, rounded({"epoch": epoch.epoch, **live}))


class LogLines:
    """Logs a step's other events, whether the trainer or the host sent them."""

    def __init__(self, context: dg.AssetExecutionContext) -> None:
        self._log = context.log
        self._counts: Counter[str] = Counter()
        self._progress_logged_at = 0.0

    def __call__(self, event: Event) -> None:
        match event:
            case Progress() if event.done == 0 or time.monotonic() > self._progress_logged_at + 20:
                self._progress_logged_at = time.monotonic()
                self._line(INFO, event, f"{event.task}: {event.done}/{event.total}")
            case Started():
                self._line(INFO, event, f"Started to {event.task} on {event.device_name}.")
            case Notice() | Controlled(accepted=True):
                self._line(INFO, event, event.message)
            case Warned() | Controlled():
                self._line(WARNING, event, event.message)
            case Log() if event.text.strip():
                self._line(INFO, event, event.text[:1000])

    def _line(self, level: int, event: Event, text: str) -> None:
        self._counts[event.type] += 1
        if self._counts[event.type] <= MAX_LINES:
            self._log.log(level, text)
        elif self._counts[event.type] == MAX_LINES + 1:
            self._log.info(f"Further {event.type} lines are not shown; see events.jsonl.")


def _crosses(before: int, done: int, total: int, marks: int) -> bool:
    return done * marks // total > before * marks // total
