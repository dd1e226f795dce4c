"""Small plots, as SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from coach_pipeline.vision.drawing import COLOURS

Points = Sequence[tuple[float, float]]

_PANEL_WIDTH, _HEIGHT = 400, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 380, 36, 210


def figure(panels: Sequence[str]) -> str:
    width = len(panels) * _PANEL_WIDTH
    placed = (f'<g transform="translate({n * _PANEL_WIDTH})">{p}</g>' for n, p in enumerate(panels))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{_HEIGHT}" '
        f'viewBox="0 0 {width} {_HEIGHT}" font-family="sans-serif" font-size="12" fill="#333">'
        f'<rect width="100%" height="100%" fill="white"/>{"".join(placed)}</svg>'
    )


def _ticks(largest: float, least_gap: float) -> list[float]:
    """Round numbers from 0 to at least `largest`."""
    rough = max(largest / 5, least_gap)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [gap * index for index in range(max(math.ceil(largest / gap), 1) + 1)]


def panel(title: str, x_name: str, lines: Mapping[str, Points], as_dots: bool = False) -> str:
    points = [point for line in lines.values() for point in line]
    x_ticks = _ticks(max((x for x, _ in points), default=1), 1)
    y_ticks = _ticks(max((y for _, y in points), default=1), 0.001)

    def place(x: float, y: float) -> tuple[float, float]:
        across = _LEFT + x / x_ticks[-1] * (_RIGHT - _LEFT)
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
            path, width = " ".join([*places[:1], *places]), 2 if len(line) > 1 else 6
            parts.append(f'<polyline points="{path}" {pen} stroke-width="{width}"/>')
    return "".join(parts)
