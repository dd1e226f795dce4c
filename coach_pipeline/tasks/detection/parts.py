"""A detector's verdicts on the parts of a split, as the line would get them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from coach_pipeline.tasks.detection.predictions import Results
from coach_pipeline.tasks.detection.thresholds import STEPS
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.scores import Threshold
from coach_pipeline.tasks.verdicts import Verdicts, nearest_to_meet
from coach_pipeline.vision.detections import Detections, Id
from coach_pipeline.vision.inspections import DetectionResult, relative_scores
from coach_pipeline.vision.labels import Sample, Split
from coach_pipeline.vision.rules import Rules


class DetectedParts:
    """A part is faulty if its labels, taken as detections, would get `nok` under the rules."""

    def __init__(self, split: Split, results: Results, rules: Rules) -> None:
        self._split, self._rules = split, rules
        by_image = defaultdict[Id, Results](list)
        for result in results:
            by_image[result["image_id"]].append(result)
        self._found = [_detections(split, sample, by_image[sample.id]) for sample in split.samples]
        labelled = [_detections(split, sample, _labels(split, sample)) for sample in split.samples]
        self._is_faulty = self._scores(labelled, [0.5] * len(split.classes)) >= 0.5

    def verdicts(self, thresholds: Sequence[Threshold]) -> Verdicts:
        scores = self._scores(self._found, [one.value for one in thresholds])
        return Verdicts(self._is_faulty, scores >= DetectionResult.threshold)

    def meeting(self, goal: Goal, thresholds: Sequence[Threshold]) -> list[Threshold]:
        """All defects' thresholds move together, by the least that meets the goals for parts."""
        if not goal.for_parts:
            return list(thresholds)
        scores = self._scores(self._found, [one.value for one in thresholds])
        cut = nearest_to_meet(goal, self._is_faulty, scores, DetectionResult.threshold)
        if cut is None or cut == DetectionResult.threshold:
            return list(thresholds)
        moved = relative_scores([one.value for one in thresholds], 1 - cut)
        # Whole steps, as the report counts in, on the side that keeps the goal.
        steps = (np.floor if cut < DetectionResult.threshold else np.ceil)(moved * STEPS)
        return [
            one
            if name in self._rules.count or name in self._rules.ignore
            else Threshold(max(step, 1) / STEPS, "Moved to meet the goal for parts.")
            for name, one, step in zip(self._split.classes, thresholds, steps.tolist(), strict=True)
        ]

    def for_sliders(self, thresholds: Sequence[Threshold]) -> list[tuple[bool, bool, Detections]]:
        """For each part: whether it is faulty, whether a count is wrong, and its defects."""
        limits, rules = self._by_name([one.value for one in thresholds]), self._rules
        parts = []
        for is_faulty, kept in zip(
            self._is_faulty.tolist(), map(rules.kept, self._found), strict=True
        ):
            sure = kept[kept.scores >= np.array([limits[n] for n in kept.labels], np.float32)]
            parts.append((is_faulty, bool(rules.miscount(sure)), rules.defects(kept)))
        return parts

    def _by_name(self, thresholds: Sequence[float]) -> dict[str, float]:
        return dict(zip(self._split.classes, thresholds, strict=True))

    def _scores(
        self, parts: Sequence[Detections], thresholds: Sequence[float]
    ) -> np.typing.NDArray[np.float64]:
        limits = self._by_name(thresholds)
        return np.array([DetectionResult._of(one, limits, self._rules).score for one in parts])


def _labels(split: Split, sample: Sample) -> Results:
    return [
        {"category_id": split.category_ids[a.label], "bbox": a.box_xywh, "score": 1}
        | ({"segmentation": a.mask} if a.mask else {})
        for a in sample.annotations
    ]


def _detections(split: Split, sample: Sample, results: Sequence[Mapping[str, Any]]) -> Detections:
    boxes = np.array([one["bbox"] for one in results], np.float32).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    names, ids = (
        dict(zip(split.category_ids, split.classes, strict=True)),
        [one["category_id"] for one in results],
    )
    rles = tuple(one["segmentation"] for one in results if "segmentation" in one)
    return Detections(
        boxes,
        np.array([one["score"] for one in results], np.float32),
        np.array([names[id_] for id_ in ids], np.str_),
        tuple(ids),
        (sample.width, sample.height),
        rles if rles and len(rles) == len(ids) else None,
    )
