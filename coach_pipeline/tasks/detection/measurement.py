"""How the sizes that a detector measures compare with those of the labels."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from pycocotools import mask as coco_masks

from coach_pipeline.contract.labels import Split
from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.detection.predictions import Results, detections_by_image
from coach_pipeline.tasks.detection.thresholds import labels_as_results
from coach_runtime.images.blobs import Blob, blobs_of
from coach_runtime.images.detections import Detections
from coach_runtime.verdicts.operating_point import OperatingPoint, over_thresholds

MEASURES = ("area", "length", "width")
_MIN_IOU = 0.3  # Under the usual 0.5, which would leave out the worst measurements.
_MAX_OBJECTS = 500  # Of each class.


def compare_sizes(split: Split, results: Results, point: OperatingPoint) -> list[dict[str, Value]]:
    """Return a row for each class and measure: the measured size as a share of the label's."""
    pairs: dict[str, list[tuple[Blob, Blob]]] = defaultdict(list)
    for name, label, found in matched_blobs(split, results, point):
        if len(pairs[name]) < _MAX_OBJECTS:
            pairs[name].append((label, found))
    rows: list[dict[str, Value]] = []
    for name in filter(pairs.__contains__, split.classes):
        for measure in MEASURES:
            ratios = [getattr(ours, measure) / getattr(true, measure) for true, ours in pairs[name]]
            low, median, high = np.percentile(ratios, [5, 50, 95]).tolist()
            about: dict[str, Value] = {"class": name, "measure": measure, "objects": len(ratios)}
            rows.append(about | {"median": median, "5th percentile": low, "95th percentile": high})
    return rows


def matched_blobs(
    split: Split, results: Results, point: OperatingPoint
) -> Iterator[tuple[str, Blob, Blob]]:
    """Yield the class, the label's blob and the detection's, for each label that was found."""
    labels = detections_by_image(split, labels_as_results(split))
    for labelled, candidates in zip(labels, detections_by_image(split, results), strict=True):
        found = over_thresholds(candidates, point)
        if not (labelled and found):
            continue
        is_alike = (labelled.mask_rles is None) == (found.mask_rles is None)
        theirs, ours = (list(blobs_of(one, uses_masks=is_alike)) for one in (labelled, found))
        overlaps = coco_masks.iou(_xywh(labelled), _xywh(found), [0] * len(found))
        overlaps *= labelled.labels[:, None] == found.labels
        for row, column in enumerate(overlaps.argmax(axis=1)):
            if overlaps[row, column] >= _MIN_IOU and overlaps[:, column].argmax() == row:
                yield str(labelled.labels[row]), theirs[row], ours[column]


def _xywh(found: Detections) -> list[list[float]]:
    return [[left, top, right - left, bottom - top] for left, top, right, bottom in found.boxes]
