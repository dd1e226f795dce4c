"""Contact sheets of each class's images, as the model gets them, with their labels."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from coach_pipeline.contract.labels import LabelledImages, Sample
from coach_pipeline.tasks import drawings
from coach_runtime.images.drawing import COLOURS, contact_sheet, draw_box, shrunk
from coach_runtime.images.masks import decode_mask

_UNSAFE = re.compile(r"[^\w-]")
_PER_CLASS, _SIDE = 6, 480
_OVERVIEW_CLASSES, _OVERVIEW_COLUMNS, _OVERVIEW_SIDE = 6, 3, 240
_MAX_MASKS = 100  # An image with more objects shows only their boxes.


def draw_classes(labels: LabelledImages, folder: Path, input_size: int | None) -> list[Path]:
    """A sheet for each class. `input_size` is that of a model that stretches images to a square."""
    paths = [
        folder / f"{number}-{_UNSAFE.sub('_', name)[:50]}.jpg"
        for number, name in enumerate(labels.classes, start=1)
    ]
    for path in paths:
        drawings.require_own_drawing(path)
    sheets = []
    for label, path in enumerate(paths):
        if examples := _examples(labels, label, _PER_CLASS):
            tiles = [_labelled(*one, labels.classes, _SIDE, input_size) for one in examples]
            sheets.append(drawings.save_picture(contact_sheet(tiles, 3, _SIDE), path, quality=85))
    return sheets


def draw_overview(labels: LabelledImages, path: Path, input_size: int | None) -> Path:
    """A row for each of the first classes."""
    rows = filter(
        None, (_examples(labels, n, _OVERVIEW_COLUMNS) for n in range(len(labels.classes)))
    )
    tiles = []
    for _, row in zip(range(_OVERVIEW_CLASSES), rows, strict=False):
        tiles += [_labelled(*one, labels.classes, 2 * _OVERVIEW_SIDE, input_size) for one in row]
        tiles += [Image.new("RGB", tiles[-1].size, "white")] * (_OVERVIEW_COLUMNS - len(row))
    sheet = contact_sheet(tiles, _OVERVIEW_COLUMNS, _OVERVIEW_SIDE)
    return drawings.save_picture(sheet, path, quality=65)


def _examples(labels: LabelledImages, label: int, count: int) -> list[tuple[str, Sample]]:
    """The splits take turns, since each may have been labelled in another way."""
    ranked = []
    for name, split in labels.splits.items():
        own = [s for s in split.samples if any(a.label == label for a in s.annotations)]
        ranked += [
            (rank, name, s) for rank, s in enumerate(own[:: max(len(own) // count, 1)][:count])
        ]
    return [(name, sample) for _, name, sample in sorted(ranked, key=lambda row: row[0])[:count]]


def _labelled(
    split: str, sample: Sample, classes: Sequence[str], side: int, input_size: int | None
) -> Image.Image:
    image = sample.open()
    if input_size:
        image = image.resize((input_size, input_size), Image.Resampling.BICUBIC)
    picture, _ = shrunk(image, side)
    scale = np.divide(picture.size, (sample.width, sample.height))
    for annotation in sample.annotations:
        colour = COLOURS[annotation.label % len(COLOURS)]
        corner, size = np.reshape(annotation.box_xywh, (2, 2)) * scale
        if annotation.mask and len(sample.annotations) <= _MAX_MASKS:
            tint = Image.fromarray(decode_mask(annotation.mask) * np.uint8(110))
            picture.paste(colour, mask=tint.resize(picture.size, Image.Resampling.BOX))
        draw_box(picture, [*corner, *corner + size], colour, classes[annotation.label])
    draw_box(
        picture,
        (0, picture.height - 1, 1, picture.height),
        "#1c2128",
        f"{split}: {sample.file_name}",
    )
    return picture
