"""A detector's scores on a split."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from coach_pipeline.contract.average_precision import average_precision
from coach_pipeline.contract.labels import Split
from coach_pipeline.reporting.summary import Summary, Value


def score_detections(split: Split, results: Sequence[Mapping[str, Any]]) -> Summary:
    objects = Counter(a.label for s in split.samples for a in s.annotations if not a.crowd)
    values: dict[str, Value] = {}
    rows: list[dict[str, Value]] = [
        {"class": name, "category_id": split.category_ids[label], "objects": objects[label]}
        for label, name in enumerate(split.classes)
    ]
    kinds: dict[str, Literal["bbox", "segm"]] = {"": "bbox"}
    if split.has_masks and any("segmentation" in result for result in results):
        kinds["mask_"] = "segm"
    for prefix, kind in kinds.items():
        overall, per_class = average_precision(split, results, kind)
        for row, score in zip([values, *rows], [overall, *per_class], strict=True):
            row |= {f"{prefix}ap": score.ap, f"{prefix}ap50": score.ap50}
    return Summary(values, {"per_class": rows})
