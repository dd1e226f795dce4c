"""A plot of a dataset's box sizes."""

import math
from collections.abc import Sequence
from pathlib import Path

from coach_pipeline.contract.labels import Split
from coach_pipeline.reporting.plots import figure, panel
from coach_runtime.images.drawing import COLOURS
from coach_runtime.storage import write_text

_MAX_DOTS = 1200


def plot_box_sizes(classes: Sequence[str], split: Split, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, _box_sizes(classes, split))
    return path


def _box_sizes(classes: Sequence[str], split: Split) -> str:
    dots: dict[str, list[tuple[float, float]]] = {}
    for sample in split.samples[:: math.ceil(len(split.samples) / 5000)]:
        for annotation in sample.annotations:
            width, height = annotation.box_xywh[2:]
            shares = (width / sample.width, height / sample.height)
            across, down = (100 * min(max(share, 0), 1) for share in shares)
            dots.setdefault(classes[annotation.label], []).append((across, down))
    commonest = sorted(dots, key=lambda name: -len(dots[name]))[: len(COLOURS)]
    most = _MAX_DOTS // max(len(commonest), 1)
    shown = {name: dots[name][:: math.ceil(len(dots[name]) / most)] for name in commonest}
    return figure([panel("Height", "width, both in % of the image's", shown, as_dots=True)])
