"""Pictures of a dataset's labels."""

import math
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from coach_pipeline.contract.atomic import atomically, write_text
from coach_pipeline.reporting.plots import figure, panel
from coach_pipeline.vision.drawing import COLOURS, contact_sheet, draw_box, shrunk
from coach_pipeline.vision.labels import Sample, Split

_MAX_DOTS, _ON_THE_SHEET, _TILE = 1200, 6, 300


def draw_overview(classes: Sequence[str], split: Split, folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    write_text(sizes := folder / "box_sizes.svg", _box_sizes(classes, split))
    with atomically(sheet := folder / "samples.jpg") as partial:
        tiles = [_labelled(sample, classes) for sample in _varied(split.samples)]
        contact_sheet(tiles, columns=3, side=_TILE).save(partial, "JPEG", quality=70)
    return {"box_sizes": sizes, "samples": sheet}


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


def _varied(samples: Sequence[Sample]) -> list[Sample]:
    """One for each class first, then some from all through the split."""
    firsts: dict[int, int] = {}
    for row, sample in enumerate(samples):
        for annotation in sample.annotations:
            firsts.setdefault(annotation.label, row)
    spread = range(0, len(samples), max(len(samples) // _ON_THE_SHEET, 1))
    return [
        samples[row] for row in list(dict.fromkeys([*firsts.values(), *spread]))[:_ON_THE_SHEET]
    ]


def _labelled(sample: Sample, classes: Sequence[str]) -> Image.Image:
    picture, scale = shrunk(sample.open(), 2 * _TILE)
    for annotation in sample.annotations:
        left, top, width, height = (value * scale for value in annotation.box_xywh)
        colour, name = COLOURS[annotation.label % len(COLOURS)], classes[annotation.label]
        draw_box(picture, (left, top, left + width, top + height), colour, name)
    return picture
