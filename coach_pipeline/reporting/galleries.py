"""A report's pictures of single parts, with what the model and the labels say of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from coach_pipeline.contract.labels import Sample
from coach_pipeline.reporting.page import Card, jpeg_uri
from coach_runtime.images.drawing import draw_box, shrunk
from coach_runtime.images.masks import decode_window, mask_area
from coach_runtime.verdicts.results import (
    AnomalyVerdict,
    ClassVerdict,
    DetectorVerdict,
    HeatmapVerdict,
    Verdict,
)

Box = Sequence[float]  # Left, top, right and bottom.

MAX_PICTURES = 1000  # In one gallery. Further parts get a card without one.
_PIXELS = 5_000_000  # For the pictures of one gallery, which then takes a megabyte or two.
_MIN_SIDE, _MAX_SIDE = 96, 400
_LABEL_COLOUR = "#FFD60A"
_MIN_CLOSE_UP = 64  # Pixels of the photo.
_MAX_CLOSE_UP = 0.5  # A share of the photo's longer side. A larger defect shows without one.


@dataclass(frozen=True)
class ShownPart:
    sample: Sample
    claim: str
    result: Verdict | None = None


def draw_cards(parts: Sequence[ShownPart]) -> list[Card]:
    """Return a card for each part. The more there are, the smaller their pictures."""
    side = round(math.sqrt(_PIXELS / max(len(parts), 1)))
    side = min(max(side, _MIN_SIDE), _MAX_SIDE)
    cards = [_card(part, side) for part in parts[:MAX_PICTURES]]
    return cards + [Card(part.claim, part.sample.file_name) for part in parts[MAX_PICTURES:]]


def _card(part: ShownPart, side: int) -> Card:
    image = part.sample.open()
    plain, scale = shrunk(image, side)
    picture = part.result.draw(plain) if part.result else plain.copy()
    labelled = _labelled_boxes(part.sample)
    for box in labelled:
        # A little outside the defect, so that the line does not hide it.
        corners = np.multiply(box, scale) + np.array([-3, -3, 3, 3])
        draw_box(picture, corners.tolist(), _LABEL_COLOUR, " ")
    boxes = labelled or _found_boxes(part.result)
    second = _close_up(image, boxes[0], side // 2) if boxes else None
    if not second and isinstance(part.result, HeatmapVerdict):
        second = shrunk(plain, side // 2)[0]  # The heat map may hide the defect.
    pictures = [picture, second] if second else [picture]
    return Card(part.claim, part.sample.file_name, list(map(jpeg_uri, pictures)))


def _labelled_boxes(sample: Sample) -> list[Box]:
    """Return where the labels put defects. A class for the whole image gives no place."""
    boxes: list[Box] = []
    for annotation in sample.annotations:
        left, top, width, height = annotation.box_xywh
        if (width, height) != (sample.width, sample.height):
            boxes.append((left, top, left + width, top + height))
        elif annotation.mask and mask_area(annotation.mask):
            boxes.append(decode_window(annotation.mask).box)
    return boxes


def _found_boxes(result: Verdict | None) -> list[Box]:
    """Return the places that made a part `nok`, the surest first."""
    if result is None or result.verdict != "nok":
        return []
    if isinstance(result, AnomalyVerdict):
        return list(result.regions.boxes.tolist())
    if isinstance(result, DetectorVerdict):
        return list(result.detections.boxes.tolist())
    return [result.focus] if isinstance(result, ClassVerdict) else []


def _close_up(image: Image.Image, box: Box, side: int) -> Image.Image | None:
    """Return the surroundings of a small box, with nothing drawn on them."""
    left, top, right, bottom = box
    span = max(2 * (right - left), 2 * (bottom - top), _MIN_CLOSE_UP)
    if span > min(_MAX_CLOSE_UP * max(image.size), *image.size):
        return None
    x = min(max((left + right - span) / 2, 0), image.width - span)
    y = min(max((top + bottom - span) / 2, 0), image.height - span)
    return shrunk(image.crop((x, y, x + span, y + span)), side)[0]
