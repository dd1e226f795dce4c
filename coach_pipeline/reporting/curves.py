"""The loss and validation curves, as an SVG picture."""

import math
from collections.abc import Iterable
from statistics import fmean

from coach_pipeline.contract.events import Epoch, Event, Step
from coach_pipeline.reporting.plots import Points, figure, panel

_MAX_POINTS, _SPARKS, _BARS = 200, 40, "▁▂▃▄▅▆▇█"


class Curves:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        # By step and epoch, so that work repeated after a crash replaces its first try.
        self._buckets: dict[int, dict[int, float]] = {}
        self._epochs: dict[int, Epoch] = {}
        for event in events:
            self.add(event)

    def __bool__(self) -> bool:
        """A model that is fitted in one go has none."""
        return bool(self._buckets or self._epochs)

    def add(self, event: Event) -> None:
        if isinstance(event, Step):
            bucket = (event.step - 1) * _MAX_POINTS // event.total_steps
            self._buckets.setdefault(bucket, {})[event.step] = event.loss
        elif isinstance(event, Epoch):
            self._epochs[event.epoch] = event

    def _loss(self) -> Points:
        loss = [(max(b), fmean(b.values())) for _, b in sorted(self._buckets.items())]
        return loss or [(e.step, e.loss) for e in self._epochs.values()]  # log_interval was 0.

    def sparkline(self) -> str:
        """The loss so far, as a line of text."""
        losses = [loss for _, loss in self._loss()]
        size = max(math.ceil(len(losses) / _SPARKS), 1)
        means = [fmean(losses[start : start + size]) for start in range(0, len(losses), size)]
        low, high = min(means, default=0), max(means, default=0)
        return "".join(_BARS[round((mean - low) / (high - low or 1) * 7)] for mean in means)

    def svg(self) -> str:
        metrics: dict[str, list[tuple[float, float]]] = {}
        for number, epoch in sorted(self._epochs.items()):
            for name, value in epoch.metrics.items():
                metrics.setdefault(name, []).append((number, value))
        loss = panel("Training loss", "step", {"": self._loss()})
        return figure([loss, panel("Validation", "epoch", metrics)])
