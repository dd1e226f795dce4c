"""A detector's parts: each image's results as the line would see them, and its thresholds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coach_pipeline.contract.cross_validation import look_faulty
from coach_pipeline.contract.labels import Sample, Split
from coach_pipeline.tasks.detection.predictions import Results
from coach_pipeline.tasks.detection.thresholds import STEPS
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.options import EvaluationOptions, Goal
from coach_pipeline.tasks.scores import Threshold
from coach_pipeline.tasks.thresholds import (
    MIN_PARTS,
    Calibration,
    default_threshold,
    expected_false_rejects,
    nearest_to_meet,
)
from coach_runtime.images.detections import Detections, Id
from coach_runtime.verdicts.frames import Frame
from coach_runtime.verdicts.operating_point import (
    DetectorPrediction,
    OperatingPoint,
    decide,
    relative_scores,
)
from coach_runtime.verdicts.results import DetectorVerdict
from coach_runtime.verdicts.rules import Rules

_NOISE = 0.05  # As a part's score. Under this, a candidate says nothing of the part.


def detected_parts(
    split: Split, results: Results, rules: Rules, frames: Sequence[Frame] | None = None
) -> LabelledParts:
    """A part is faulty if its labels, taken as detections, would get `nok` under the rules."""
    by_image = defaultdict[Id, Results](list)
    for result in results:
        by_image[result["image_id"]].append(result)
    certain = OperatingPoint(dict.fromkeys(split.classes, 0.5), rules)
    predictions, is_faulty = [], []
    for row, sample in enumerate(split.samples):
        found = _detections(split, sample, by_image[sample.id])
        predictions.append(DetectorPrediction(found, frame=frames[row] if frames else None))
        labelled = DetectorPrediction(_detections(split, sample, _labels(split, sample)))
        is_faulty.append(decide(labelled, certain).verdict == "nok")
    return LabelledParts(split.samples, np.array(is_faulty, np.bool_), predictions)


def calibrate_parts(
    parts: LabelledParts,
    point: OperatingPoint,
    for_objects: Mapping[str, Threshold],
    options: EvaluationOptions,
) -> Calibration:
    """Move the defects' thresholds together, from those that suit their objects best."""
    point = replace(point, thresholds={name: one.value for name, one in for_objects.items()})
    goal, scores = Goal.parse(options.goal), parts.scores(point)
    # A wrong count scores 1 at any threshold.
    is_good = ~parts.is_faulty & (scores < 1)
    cut, left_out, good = Threshold(DetectorVerdict.threshold, ""), [], None
    if is_good.sum() >= MIN_PARTS and not goal.measure:
        faulty = scores[parts.is_faulty & (scores < 1)]
        rows = np.flatnonzero(is_good)[look_faulty(scores[is_good].tolist(), faulty.tolist())]
        rows = rows[[not parts.samples[row].is_corrected for row in rows]]
        left_out, is_good[rows] = [parts.samples[row] for row in rows], False
        good = scores[is_good].clip(min=_NOISE)
        cut = default_threshold(good, faulty, options.wanted_false_rejects, preferred=cut.value)
    if goal.for_parts:
        kept = parts.without(left_out)
        value = nearest_to_meet(goal, kept.is_faulty, kept.scores_on_the_line(point), cut.value)
        if value not in (None, cut.value):
            cut = Threshold(value, "Moved to meet the goal for parts.")
    fixed = {*point.rules.count, *point.rules.ignore}
    fixed |= set() if goal.for_parts else options.goals.keys()
    thresholds = {
        name: one if name in fixed or cut.value == DetectorVerdict.threshold else _moved(one, cut)
        for name, one in for_objects.items()
    }
    if good is None:
        return Calibration(thresholds)
    expected = expected_false_rejects(good, cut.value, len(good), len(left_out))
    return Calibration(thresholds, expected, left_out)


def _moved(threshold: Threshold, cut: Threshold) -> Threshold:
    """Return the threshold at which a part is rejected from a score of `cut` up."""
    value = float(relative_scores(threshold.value, 1 - cut.value))
    # Whole steps, as the report counts in, and away from where it was, so that a goal is kept.
    step = (np.floor if cut.value < DetectorVerdict.threshold else np.ceil)(value * STEPS)
    return Threshold(max(float(step), 1) / STEPS, cut.reason)


def for_sliders(parts: LabelledParts, point: OperatingPoint) -> list[tuple[bool, bool, Detections]]:
    """Return for each part whether it is faulty, whether it fails at any threshold, its defects."""
    rows, rules = [], point.rules
    for is_faulty, one in zip(parts.is_faulty.tolist(), parts.predictions, strict=True):
        assert isinstance(one, DetectorPrediction)
        kept = rules.kept(one.candidates)
        limits = np.array([point.thresholds[name] for name in kept.labels], np.float32)
        fails = rules.miscount(kept[kept.scores >= limits]) or (
            one.frame and point.unusable(one.frame)
        )
        rows.append((is_faulty, bool(fails), rules.defects(kept)))
    return rows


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
