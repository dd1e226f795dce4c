"""Detections as first labels, for a person to correct."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from coach_pipeline.contract.errors import InputError
from coach_pipeline.runtime.detector import DetectorModel
from coach_pipeline.runtime.prompts import prompt_texts
from coach_pipeline.tasks.base import PredictRequest
from coach_pipeline.tasks.detection.outputs import FileDetections
from coach_pipeline.vision.detections import Detections
from coach_pipeline.vision.detector_graph import NO_LIMIT


def prelabel(
    model: DetectorModel, request: PredictRequest, names: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    texts = prompt_texts(request.prompts or None)
    prompts = model.engine.encode_prompts(texts, request.min_confidence, NO_LIMIT)
    threshold_of = dict(zip((c.name for c in prompts.classes), prompts.thresholds, strict=True))
    if names and len(names) != len(threshold_of):
        raise InputError("Two of the prompts mean the same to the model. Leave one out.")
    floor = min(threshold_of.values()) / 2  # Near misses count towards an image's uncertainty.
    everything = replace(request, min_confidence=floor, max_detections=NO_LIMIT)
    detections = FileDetections(model._stream, everything, root=request.paths[0])
    labelled = [_label(name, found, threshold_of) for name, found in detections]
    return _as_coco(labelled, list(threshold_of), list(names or threshold_of)), detections.errors


def _label(name: str, found: Detections, threshold_of: Mapping[str, float]) -> dict[str, Any]:
    """Its uncertainty is about how many of its detections could have gone the other way."""
    objects, uncertainty = [], 0.0
    for label, result in zip(found.labels.tolist(), found.to_coco(), strict=True):
        threshold = threshold_of[label]
        uncertainty += max(1 - abs(result["score"] - threshold) / (threshold / 2 or 1), 0)
        if result["score"] >= threshold:
            objects.append((label, result["bbox"], result["score"]))
    width, height = found.image_size_wh
    size = {"width": width, "height": height}
    return {"file_name": name, **size, "uncertainty": round(uncertainty, 3), "objects": objects}


def _as_coco(
    images: list[dict[str, Any]], labels: Sequence[str], names: Sequence[str]
) -> dict[str, Any]:
    """As both CVAT and Label Studio take it: boxes alone, and every id a number from 1."""
    images.sort(key=lambda image: -image["uncertainty"])
    annotations: list[dict[str, Any]] = []
    for id_, image in enumerate(images, start=1):
        image["id"] = id_
        for label, box, score in image.pop("objects"):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": id_,
                    "category_id": labels.index(label) + 1,
                    "bbox": box,
                    "area": round(box[2] * box[3], 2),
                    "segmentation": [],
                    "iscrowd": 0,
                    "score": score,
                }
            )
    categories = [{"id": n, "name": name, "supercategory": ""} for n, name in enumerate(names, 1)]
    return {"licenses": [], "categories": categories, "images": images, "annotations": annotations}
