"""Pictures as files: drawn results, and contact sheets of a dataset's labels."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from coach_pipeline.contract.labels import LabelledImages, Sample, SortedSplit
from coach_runtime.errors import InputError
from coach_runtime.images.drawing import COLOURS, contact_sheet, draw_box, shrunk
from coach_runtime.images.masks import decode_mask
from coach_runtime.storage import atomically

_MAX_SIDE, _SHEET_SIDE = 1600, 320
_COMMENT = b"Drawn by coach"
_UNSAFE = re.compile(r"[^\w-]")
_PER_CLASS, _SIDE = 6, 480
_OVERVIEW_CLASSES, _OVERVIEW_COLUMNS, _OVERVIEW_SIDE = 6, 3, 240
_MAX_MASKS = 100  # An image with more objects shows only their boxes.


def drawing_path(folder: Path, name: str) -> Path:
    return folder / (name if name.endswith(".jpg") else f"{name}.jpg")


def require_own_drawing(path: Path) -> None:
    """Raise InputError if a file is there that coach did not draw."""
    if path.exists():
        with path.open("rb") as file:
            if _COMMENT not in file.read(1024):
                raise InputError(f"{path} would be overwritten. Give --draw an empty folder.")


def write_drawing(
    picture: Image.Image, draw: Callable[[Image.Image], Image.Image], path: Path
) -> None:
    """Save a drawing at the image's own size, unless its captions would then be lost in it."""
    if max(picture.size) > _MAX_SIDE:
        picture, _ = shrunk(picture, _MAX_SIDE)
    save_picture(draw(picture), path, quality=90)


def save_sheet(pictures: Iterable[Image.Image], path: Path) -> None:
    require_own_drawing(path)
    small = [shrunk(picture, _SHEET_SIDE)[0] for picture in pictures]
    save_picture(contact_sheet(small, columns=5, side=_SHEET_SIDE), path, quality=90)


def save_picture(picture: Image.Image, path: Path, quality: int) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomically(path) as partial:
        picture.save(partial, "JPEG", quality=quality, comment=_COMMENT)
    return path


def draw_classes(labels: LabelledImages, folder: Path, input_size: int | None) -> list[Path]:
    """Save a sheet for each class, and one of the images with no object.

    `input_size` is for a model that stretches images square.
    """
    paths: dict[int | None, Path] = {
        label: folder / f"{label + 1}-{_UNSAFE.sub('_', name)[:50]}.jpg"
        for label, name in enumerate(labels.classes)
    }
    paths[None] = folder / "no-objects.jpg"
    for path in paths.values():
        require_own_drawing(path)
    captions = _captions(labels)
    sheets = []
    for label, path in paths.items():
        if examples := _examples(labels, label, _PER_CLASS):
            tiles = [_labelled(*one, captions, _SIDE, input_size) for one in examples]
            sheets.append(save_picture(contact_sheet(tiles, 3, _SIDE), path, quality=85))
    return sheets


def draw_overview(labels: LabelledImages, path: Path, input_size: int | None) -> Path:
    """Save a sheet with a row for each of the first classes."""
    rows = filter(
        None, (_examples(labels, n, _OVERVIEW_COLUMNS) for n in range(len(labels.classes)))
    )
    tiles = []
    for _, row in zip(range(_OVERVIEW_CLASSES), rows, strict=False):
        tiles += [_labelled(*one, _captions(labels), 2 * _OVERVIEW_SIDE, input_size) for one in row]
        tiles += [Image.new("RGB", tiles[-1].size, "white")] * (_OVERVIEW_COLUMNS - len(row))
    sheet = contact_sheet(tiles, _OVERVIEW_COLUMNS, _OVERVIEW_SIDE)
    return save_picture(sheet, path, quality=65)


def _captions(labels: LabelledImages) -> list[str]:
    """Return the classes' names. A class of whole parts has its verdict too."""
    split = next(iter(labels.splits.values()), None)
    if not isinstance(split, SortedSplit):
        return labels.classes
    return [f"{name}: {'good' if name in split.good else 'faulty'}" for name in labels.classes]


def _examples(labels: LabelledImages, label: int | None, count: int) -> list[tuple[str, Sample]]:
    """Return images of a class, or of none. Splits take turns, as each may be labelled its way."""
    ranked = []
    for name, split in labels.splits.items():
        own = [s for s in split.samples if _shows(s, label)]
        ranked += [
            (rank, name, s) for rank, s in enumerate(own[:: max(len(own) // count, 1)][:count])
        ]
    return [(name, sample) for _, name, sample in sorted(ranked, key=lambda row: row[0])[:count]]


def _shows(sample: Sample, label: int | None) -> bool:
    labels = {annotation.label for annotation in sample.annotations}
    return not labels if label is None else label in labels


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
