"""Plots as SVG: the training curves, and the panels that they and the reports are made of."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from statistics import fmean

from coach_pipeline.contract.events import Epoch, Event, Step
from coach_runtime.images.drawing import COLOURS

Points = Sequence[tuple[float, float]]

_PANEL_WIDTH, _HEIGHT = 400, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 380, 36, 210
_MAX_POINTS = 200  # Of the loss curve.
_SPARKLINE_LENGTH = 40
_BARS = "▁▂▃▄▅▆▇█"


class Curves:
    """A training's loss and validation scores, gathered from its events."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        # By step and epoch, so that work repeated after a crash replaces its first try.
        self._buckets: dict[int, dict[int, float]] = {}
        self._epochs: dict[int, Epoch] = {}
        for event in events:
            self.add(event)

    def __bool__(self) -> bool:
        """Tell whether there are any. A model that is fitted in one go has none."""
        return bool(self._buckets or self._epochs)

    def add(self, event: Event) -> None:
        if isinstance(event, Step):
            bucket = (event.step - 1) * _MAX_POINTS // event.total_steps
            self._buckets.setdefault(bucket, {})[event.step] = event.loss
        elif isinstance(event, Epoch):
            self._epochs[event.epoch] = event

    def sparkline(self) -> str:
        """Return the loss so far, as a line of text."""
        losses = [loss for _, loss in self._loss()]
        size = max(math.ceil(len(losses) / _SPARKLINE_LENGTH), 1)
        means = [fmean(losses[start : start + size]) for start in range(0, len(losses), size)]
        low = min(means, default=0)
        high = max(means, default=0)
        return "".join(_BARS[round((mean - low) / (high - low or 1) * 7)] for mean in means)

    def svg(self) -> str:
        metrics: dict[str, list[tuple[float, float]]] = {}
        for number, epoch in sorted(self._epochs.items()):
            for name, value in epoch.metrics.items():
                metrics.setdefault(name, []).append((number, value))
        loss = panel("Training loss", "step", {"": self._loss()})
        return figure([loss, panel("Validation", "epoch", metrics)])

    def _loss(self) -> Points:
        loss = [(max(b), fmean(b.values())) for _, b in sorted(self._buckets.items())]
        return loss or [(e.step, e.loss) for e in self._epochs.values()]  # log_interval was 0.


def figure(panels: Sequence[str]) -> str:
    """Return an SVG file with the panels side by side."""
    width = len(panels) * _PANEL_WIDTH
    placed = (f'<g transform="translate({n * _PANEL_WIDTH})">{p}</g>' for n, p in enumerate(panels))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" '
        f'viewBox="0 0 {width} {_HEIGHT}" font-family="sans-serif" font-size="12" fill="#333">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(placed)}</svg>'
    )


def panel(
    title: str,
    x_name: str,
    lines: Mapping[str, Points],
    as_dots: bool = False,
    x_ticks: Sequence[float] = (),
) -> str:
    points = [point for line in lines.values() for point in line]
    x_ticks = x_ticks or ticks(max((x for x, _ in points), default=1), 1)
    y_ticks = ticks(max((y for _, y in points), default=1), 0.001)

    def place(x: float, y: float) -> tuple[float, float]:
        across = _LEFT + (x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0]) * (_RIGHT - _LEFT)
        return round(across, 1), round(_BOTTOM - y / y_ticks[-1] * (_BOTTOM - _TOP), 1)

    def text(x: float, y: float, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'

    legend = "".join(
        f'<tspan dx="10" fill="{COLOURS[index % len(COLOURS)]}">{escape(name[:14])}</tspan>'
        for index, name in enumerate(lines)
    )
    parts = [
        text(_LEFT, 20, f'<tspan font-weight="bold">{escape(title)}</tspan>{legend}', "start"),
        text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, x_name),
        *(text(place(tick, 0)[0], _BOTTOM + 16, f"{tick:g}") for tick in x_ticks),
    ]
    for tick in y_ticks:
        y = place(0, tick)[1]
        parts += [
            f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#ddd"/>',
            text(_LEFT - 6, y + 4, f"{tick:g}", "end"),
        ]
    for index, line in enumerate(lines.values()):
        colour = COLOURS[index % len(COLOURS)]
        pen = f'fill="none" stroke="{colour}" stroke-linecap="round" stroke-linejoin="round"'
        places = ["{},{}".format(*place(*point)) for point in line]
        if as_dots:
            dots = "".join(f"M{at}h0" for at in places)
            parts.append(f'<path d="{dots}" {pen} stroke-width="4" stroke-opacity=".6"/>')
        else:  # The first point twice, so that a line of one point still shows as a dot.
            path = " ".join([*places[:1], *places])
            width = 2 if len(line) > 1 else 6
            parts.append(f'<polyline points="{path}" {pen} stroke-width="{width}"/>')
    return "".join(parts)


def ticks(largest: float, least_gap: float, smallest: float = 0) -> list[float]:
    """Return round numbers from at most `smallest` to at least `largest`."""
    rough = max((largest - smallest) / 5, least_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(smallest / gap)
    last = max(math.ceil(largest / gap), first + 1)
    return [gap * index for index in range(first, last + 1)]
