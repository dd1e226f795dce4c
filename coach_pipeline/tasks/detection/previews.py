"""Pictures of predictions."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.drawing import COLOURS, draw_box, shrunk
from coach_pipeline.vision.images import open_image
from coach_pipeline.vision.labels import Sample
from coach_pipeline.vision.masks import decode_mask

_MAX_SIDE = 800


def draw_preview(sample: Sample, found: Detections, threshold_of: dict[str, float]) -> Image.Image:
    """Labels as thin white boxes, and predictions over their threshold in their class's colour."""
    picture, scale = shrunk(sample.open(), _MAX_SIDE)
    for annotation in sample.annotations:
        left, top, width, height = (value * scale for value in annotation.box_xywh)
        draw_box(picture, (left, top, left + width, top + height), "white")
    _draw_detections(picture, found, threshold_of)
    return picture


def draw_found(path: Path, found: Detections, classes: Sequence[str]) -> Image.Image:
    """At the image's own size, unless its captions would then be lost in it."""
    picture = open_image(path)
    if max(picture.size) > 2 * _MAX_SIDE:
        picture, _ = shrunk(picture, 2 * _MAX_SIDE)
    _draw_detections(picture, found, dict.fromkeys(classes, 0.0))
    return picture


def _draw_detections(
    picture: Image.Image, found: Detections, threshold_of: dict[str, float]
) -> None:
    colour_of = {name: COLOURS[i % len(COLOURS)] for i, name in enumerate(threshold_of)}
    scale = picture.width / found.image_size_wh[0]
    # The most confident last, so that they lie on top.
    rows = [
        r for r in reversed(range(len(found))) if found.scores[r] >= threshold_of[found.labels[r]]
    ]
    for row in rows if found.mask_rles else ():
        tint = Image.fromarray(decode_mask((found.mask_rles or ())[row]).astype("uint8") * 110)
        picture.paste(colour_of[found.labels[row]], mask=tint.resize(picture.size))
    for row in rows:
        caption = f"{found.labels[row]} {found.scores[row]:.2f}"
        draw_box(
            picture, (found.boxes[row] * scale).tolist(), colour_of[found.labels[row]], caption
        )
