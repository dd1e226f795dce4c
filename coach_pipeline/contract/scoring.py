"""COCO average precision, by pycocotools. Training picks its best epoch with it too."""

import contextlib
import io
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pydantic import BaseModel

from coach_pipeline.contract.graph import COCO_MAX_DETECTIONS
from coach_pipeline.contract.labels import Split


class Score(BaseModel):
    """None means not measurable: there was nothing to find."""

    ap: float | None
    ap50: float | None


def average_precision(
    split: Split, results: Iterable[Mapping[str, Any]], kind: Literal["bbox", "segm"] = "bbox"
) -> tuple[Score, list[Score]]:
    """Score COCO results overall and per class. An object with no mask is left out of mask AP."""
    # pycocotools needs ids of one type, and breaks ties between scores in order of image id.
    samples = sorted(split.samples, key=lambda sample: (isinstance(sample.id, str), sample.id))
    image_of = {sample.id: index for index, sample in enumerate(samples)}
    label_of = {id_: label for label, id_ in enumerate(split.category_ids)}
    truth = [
        {
            "image_id": image_of[sample.id],
            "category_id": annotation.label,
            "bbox": list(annotation.box_xywh),
            "segmentation": annotation.mask,
            "iscrowd": int(annotation.crowd),
        }
        for sample in samples
        for annotation in sample.annotations
        if kind == "bbox" or annotation.mask
    ]
    found = [
        {
            **result,
            "image_id": image_of[result["image_id"]],
            "category_id": label_of[result["category_id"]],
        }
        for result in results
    ]
    images = [{"id": image_of[s.id], "width": s.width, "height": s.height} for s in samples]
    categories = [{"id": label} for label in range(len(split.category_ids))]

    def index(annotations: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        # From 1: pycocotools takes a match with id 0 for a miss. No size ranges, so no areas.
        numbered = [{**a, "id": id_, "area": 1} for id_, a in enumerate(annotations, start=1)]
        coco.dataset = {"images": images, "categories": categories, "annotations": numbered}
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(index(truth), index(found), kind)
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.params.maxDets = [COCO_MAX_DETECTIONS]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0]  # (IoU threshold, recall, class)
    return _score(precision), [_score(precision[..., c]) for c in range(len(categories))]


def _score(precision: NDArray[np.float64]) -> Score:
    measured = precision >= 0
    if not measured.any():
        return Score(ap=None, ap50=None)
    return Score(ap=precision[measured].mean(), ap50=precision[0][measured[0]].mean())
