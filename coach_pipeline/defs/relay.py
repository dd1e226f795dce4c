"""Passes a trainer's events on to Dagster, at a rate that no run's length can raise."""

import time
from collections import Counter

import dagster as dg

from coach_pipeline.contract.events import (
    Controlled,
    Epoch,
    Event,
    Log,
    Notice,
    Progress,
    Started,
    Step,
    Warned,
)
from coach_pipeline.defs.metadata import rounded, svg_metadata
from coach_pipeline.reporting.plots import Curves
from coach_pipeline.reporting.summary import describe, show

# The UI plots an asset's last 100 events, and each costs about 10 ms to store.
STEP_OBSERVATIONS, EPOCH_OBSERVATIONS = 50, 25
MAX_LINES = 200  # Of each kind of text.


def _crosses(before: int, done: int, total: int, marks: int) -> bool:
    return done * marks // total > before * marks // total


class Relay:
    def __init__(self, context: dg.AssetExecutionContext) -> None:
        self._context = context
        self._lines: Counter[str] = Counter()
        self._loss_sum, self._loss_count = 0.0, 0
        self._last_step = 0  # `log_interval` leaves gaps.
        self._progress_logged_at = 0.0
        self._curves = Curves()

    def __call__(self, event: Event) -> None:
        self._curves.add(event)
        match event:
            case Step():
                self._step(event)
            case Epoch(epoch=n) if _crosses(n - 1, n, event.total_epochs, EPOCH_OBSERVATIONS):
                scores = ", ".join(f"{name} {show(value)}" for name, value in event.metrics.items())
                best = " (best so far)" if event.best else ""
                count = f"{event.epoch}/{event.total_epochs}"
                self._context.log.info(f"Epoch {count}: loss {event.loss:.3f}, {scores}{best}")
                live = {f"live_{name}": value for name, value in event.metrics.items()}
                self._observe(epoch=event.epoch, **live)
            case Progress() if event.done == 0 or time.monotonic() > self._progress_logged_at + 20:
                self._progress_logged_at = time.monotonic()
                self._line("info", event, f"{event.task}: {event.done}/{event.total}")
            case Started():
                self._line("info", event, f"Started to {event.task} on {event.device_name}.")
            case Controlled():
                self._line("info" if event.accepted else "warning", event, event.message)
            case Notice():
                self._line("info", event, event.message)
            case Warned():
                self._line("warning", event, event.message)
            case Log() if event.text.strip():
                self._line("info", event, event.text[:1000])

    def _step(self, step: Step) -> None:
        self._loss_sum += step.loss
        self._loss_count += 1
        before, self._last_step = self._last_step, step.step
        if not before or _crosses(before, step.step, step.total_steps, STEP_OBSERVATIONS):
            loss = self._loss_sum / self._loss_count
            self._loss_sum, self._loss_count = 0.0, 0
            line = f"Step {step.step}/{step.total_steps}: {describe(step, loss)}"
            self._context.log.info(f"{line}  {self._curves.sparkline()}")
            # Dagster's own plots do not refresh, but a run's events do. This is a few kilobytes.
            curve = svg_metadata(self._curves.svg(), "curves")
            live = {"live_loss": loss, "live_learning_rate": step.learning_rate}
            self._observe(step=step.step, **live, live_curve=curve)

    def _observe(self, **metadata: float | dg.MarkdownMetadataValue) -> None:
        context = self._context
        context.log_event(
            dg.AssetObservation(
                context.asset_key, partition=context.partition_key, metadata=rounded(metadata)
            )
        )

    def _line(self, level: str, event: Event, text: str) -> None:
        self._lines[event.type] += 1
        if self._lines[event.type] <= MAX_LINES:
            getattr(self._context.log, level)(text)
        elif self._lines[event.type] == MAX_LINES + 1:
            self._context.log.info(f"Further {event.type} lines are not shown; see events.jsonl.")
