"""Shows events on stderr: as bars on a terminal, and as plain lines in a log."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich import progress as bars
from rich.console import Console
from rich.text import Text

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
from coach_pipeline.reporting.summary import describe

_LOG_SECONDS = 10  # Between lines of progress, where there are no bars.


class Display:
    def __init__(self, progress: bars.Progress) -> None:
        self._progress = progress
        self._bar = progress.add_task("Reading", total=None, detail="")
        self._title = ""
        self._loss: float | None = None
        self._printed_at = time.monotonic()

    def __call__(self, event: Event) -> None:
        match event:
            case Step():
                before = event.loss if self._loss is None else self._loss
                self._loss = 0.9 * before + 0.1 * event.loss
                self._show("Training", event.step, event.total_steps, describe(event, self._loss))
            case Progress():
                self._show(event.task, event.done, event.total)
                if self._progress.disable and time.monotonic() > self._printed_at + _LOG_SECONDS:
                    self._print(f"  {event.done:,} of {event.total:,}")
            case Epoch():
                scores = "  ".join(f"{name} {value:.3f}" for name, value in event.metrics.items())
                count = f"{event.epoch:>{len(str(event.total_epochs))}}/{event.total_epochs}"
                best = "  best" if event.best else ""
                self._print(f"  epoch {count}  loss {event.loss:.3f}  {scores}{best}")
            case Started():
                self._show(f"Loading the model to {event.task} on {event.device_name}")
            case Notice():
                self._show(event.message)
            case Controlled():
                self._print(f"  {event.message}", None if event.accepted else "yellow")
            case Warned():
                self._print(f"Warning: {event.message}", "yellow")
            case Log() if event.text.startswith(("STEP", "[")) and " STEP " in f" {event.text}":
                self._print(f"  {event.text}", "dim")  # A stage of an image's build.

    def _show(self, title: str, done: int = 0, total: int | None = None, detail: str = "") -> None:
        if title != self._title:
            self._title = title
            self._print(title)
            self._progress.remove_task(self._bar)
            self._bar = self._progress.add_task("", total=total, completed=done, detail=detail)
        self._progress.update(self._bar, completed=done, detail=detail)

    def _print(self, text: str, style: str | None = None) -> None:
        self._printed_at = time.monotonic()
        self._progress.console.print(text, style=style, markup=False, emoji=False, soft_wrap=True)


class _TimeLeft(bars.TimeRemainingColumn):
    def render(self, task: bars.Task) -> Text:
        """Leave it out for steps: their own estimate knows of validation and pauses."""
        return Text() if task.fields["detail"] else super().render(task)


@contextmanager
def display() -> Iterator[Display]:
    # Dagster points stderr at a log file while a step runs, and bars need the terminal itself.
    on_terminal = sys.stderr.isatty()
    with os.fdopen(os.dup(2), "w", errors="replace") if on_terminal else nullcontext() as terminal:
        console = Console(file=terminal, stderr=True, highlight=False)
        with bars.Progress(
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            _TimeLeft(),
            bars.TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
        ) as progress:
            yield Display(progress)
