"""Detections as first labels, for a person to correct."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import shapely

from coach_pipeline.tasks.base import PredictRequest
from coach_pipeline.tasks.outputs import FileDetections
from coach_runtime.errors import InputError, ModelError, SettingsError
from coach_runtime.images.detections import Detections
from coach_runtime.images.masks import Rle, decode_mask
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.detector_graph import NO_LIMIT
from coach_runtime.models.drift import find_profile
from coach_runtime.models.model import Model
from coach_runtime.models.prompts import prompt_texts
from coach_runtime.verdicts.frames import texture

_NOVEL = 5  # An image unlike anything seen counts as this many doubtful detections, or more.
_OUTLINE_PIXELS = 0.9  # How far a polygon may stray from its mask, to have fewer corners.


class Prelabelled(NamedTuple):
    name: str
    found: Detections
    uncertainty: float | None = None


def prelabel(
    model: Model, request: PredictRequest, names: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """Return a COCO file's content, and the errors. `names` has a class's name for each prompt."""
    if not isinstance(model, DetectorModel):
        raise SettingsError("Only a detector can pre-label images. Set `model` to owlvit or sam3.")
    texts = prompt_texts(request.prompts or None)
    prompts = model.encode_prompts(texts, request.min_confidence, NO_LIMIT)
    threshold_of = prompts.threshold_of
    if names and len(names) != len(threshold_of):
        raise InputError("Two of the prompts mean the same to the model. Leave one out.")
    floor = min(threshold_of.values()) / 2  # Near misses count towards an image's uncertainty.
    everything = replace(request, min_confidence=floor, max_detections=NO_LIMIT)
    detections = FileDetections(model, everything, root=request.paths[0])
    known = None
    images = []
    with suppress(ModelError):  # An untuned model has seen nothing to compare with.
        known = None if names else find_profile(model).neighbours
    for one, found in detections:
        novelty = 0.0
        if known:
            embedding = found.embedding
            embedding = texture(one.open(model.reader)) if embedding is None else embedding
            novelty = float(known.novelty(known.project(embedding[None]))[0])
        images.append(_label(one.name, found, threshold_of, novelty))
    images.sort(key=lambda image: -(image.uncertainty or 0))
    labels = list(threshold_of)
    return as_coco(images, labels, names or labels), detections.errors


def _label(
    name: str, found: Detections, threshold_of: Mapping[str, float], novelty: float
) -> Prelabelled:
    """Keep the confident detections, and count those that could have gone the other way."""
    thresholds = np.array([threshold_of[label] for label in found.labels.tolist()], np.float32)
    nearness = 1 - abs(found.scores - thresholds) / np.where(thresholds, thresholds / 2, 1)
    uncertainty = float(nearness.clip(min=0).sum()) + _NOVEL * novelty * (novelty > 1)
    return Prelabelled(name, found[found.scores >= thresholds], round(uncertainty, 3))


def as_coco(
    images: Sequence[Prelabelled], labels: Sequence[str], names: Sequence[str]
) -> dict[str, Any]:
    """Return COCO as CVAT and Label Studio take it: masks as polygons, and ids from 1."""
    listed: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for id_, (name, found, uncertainty) in enumerate(images, start=1):
        width, height = found.image_size_wh
        listed.append({"id": id_, "file_name": name, "width": width, "height": height})
        if uncertainty is not None:
            listed[-1]["uncertainty"] = uncertainty
        for one, result, area in zip(found, found.to_coco(id_), found.areas.tolist(), strict=True):
            own = {
                "id": len(annotations) + 1,
                "category_id": labels.index(one.label) + 1,
                "area": round(area, 2),
                "segmentation": polygons_of(one.mask_rle) if one.mask_rle else [],
                "iscrowd": 0,
            }
            annotations.append(result | own)
    return {
        "licenses": [],
        "categories": [{"id": n, "name": c, "supercategory": ""} for n, c in enumerate(names, 1)],
        "images": listed,
        "annotations": annotations,
    }


def polygons_of(rle: Rle) -> list[list[float]]:
    """Return each piece's outline, the largest first. COCO's polygons cannot have holes."""
    rows, columns = np.nonzero(np.diff(decode_mask(rle), prepend=False, append=False))
    runs = shapely.box(columns[::2], rows[::2], columns[1::2], rows[::2] + 1)
    pieces = sorted(shapely.get_parts(shapely.union_all(runs)), key=lambda piece: -piece.area)
    return [
        shapely.get_coordinates(piece.exterior.simplify(_OUTLINE_PIXELS))[:-1].ravel().tolist()
        for piece in pieces
    ]
