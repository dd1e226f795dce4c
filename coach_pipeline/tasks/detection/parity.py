"""Compares two runs of one detector, given as COCO results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from coach_pipeline.contract.average_precision import average_precision
from coach_pipeline.contract.labels import Sample, Split
from coach_pipeline.reporting.summary import Parity
from coach_pipeline.tasks.detection.predictions import Results, by_image

# Boxes as a share of the image's side, masks as a share of their union.
LIMITS = {"score": 1e-3, "box": 1e-3, "mask": 0.02, "ap": 0.005}
# Near the end of an image's list, a tie can put a detection in one run and out of the other.
_COMPARED_PER_IMAGE = 20
_MIN_MASK = 200  # Pixels. In a smaller one, a single borderline pixel would weigh too much.


def compare(split: Split, reference: Results, candidate: Results) -> Parity:
    """Compare each of the reference's best detections with its twin, and the two runs' AP."""
    worst = {"score": 0.0, "box": 0.0}
    expected = by_image(reference)
    found = by_image(candidate)
    for sample in split.samples:
        for one in expected[sample.id][:_COMPARED_PER_IMAGE]:
            for name, difference in _differences(one, found[sample.id], sample).items():
                worst[name] = max(worst.get(name, 0.0), difference)
    before, after = (average_precision(split, r)[0].ap or 0.0 for r in (reference, candidate))
    worst["ap"] = abs(before - after)
    faults = [
        f"{name} differs by {difference:.2g}, over the limit of {LIMITS[name]}"
        for name, difference in worst.items()
        if difference > LIMITS[name]
    ]
    measured = {f"{name}_difference": difference for name, difference in worst.items()}
    return Parity(
        {**measured, "pytorch_ap": before, "onnx_ap": after, "images": len(split.samples)}, faults
    )


def _differences(one: Mapping[str, Any], others: Results, sample: Sample) -> dict[str, float]:
    others = [other for other in others if other["category_id"] == one["category_id"]]
    if not others:
        return {"score": one["score"], "box": 1.0}
    scores = abs(np.array([other["score"] for other in others]) - one["score"])
    # Less the 0.01 pixel to which results are rounded.
    pixels = abs(np.array([other["bbox"] for other in others]) - one["bbox"]) - 0.011
    boxes = (pixels.clip(min=0) / ([sample.width, sample.height] * 2)).max(axis=1)
    twin = int((scores + boxes).argmin())
    differences = {"score": float(scores[twin]), "box": float(boxes[twin])}
    if "segmentation" in one:
        pair = [one["segmentation"], others[twin]["segmentation"]]
        union, both = (int(coco_mask.area(coco_mask.merge(pair, intersect=i))) for i in (0, 1))
        differences["mask"] = (union - both) / max(union, _MIN_MASK)
    return differences
