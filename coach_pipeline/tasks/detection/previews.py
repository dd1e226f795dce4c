"""Pictures of predictions."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from coach_pipeline.contract.labels import Sample, Split
from coach_pipeline.tasks.detection.predictions import Results
from coach_pipeline.tasks.drawings import save_picture
from coach_runtime.images.detections import Detections
from coach_runtime.images.drawing import contact_sheet, draw_box, shrunk

_MAX_SIDE, _PREVIEWS, _ON_THE_SHEET = 800, 12, 4


def write_previews(
    split: Split, results: Results, thresholds: Mapping[str, float], folder: Path
) -> Path:
    """Returns a sheet of the first few."""
    shown = split.samples[:: max(len(split.samples) // _PREVIEWS, 1)][:_PREVIEWS]
    pictures = [_preview(sample, split, results, thresholds) for sample in shown]
    for number, picture in enumerate(pictures, start=1):
        save_picture(picture, folder / f"{number:02}.jpg", quality=75)
    sheet = contact_sheet(pictures[:_ON_THE_SHEET], columns=2, side=400)
    return save_picture(sheet, folder / "sheet.jpg", quality=75)


def _preview(
    sample: Sample, split: Split, results: Results, thresholds: Mapping[str, float]
) -> Image.Image:
    """Labels as thin white boxes, and predictions over their threshold in their class's colour."""
    picture, scale = shrunk(sample.open(), _MAX_SIDE)
    for annotation in sample.annotations:
        left, top, width, height = (value * scale for value in annotation.box_xywh)
        draw_box(picture, (left, top, left + width, top + height), "white")
    name_of = dict(zip(split.category_ids, split.classes, strict=True))
    own = [result for result in results if result["image_id"] == sample.id]
    own = [
        result for result in own if result["score"] >= thresholds[name_of[result["category_id"]]]
    ]
    boxes = np.array([result["bbox"] for result in own], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    found = Detections(
        boxes,
        np.array([result["score"] for result in own], np.float32),
        np.array([name_of[result["category_id"]] for result in own]),
        tuple(result["category_id"] for result in own),
        (sample.width, sample.height),
        tuple(result["segmentation"] for result in own if "segmentation" in result) or None,
    )
    return found.draw(picture)
