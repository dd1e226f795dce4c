"""A detector's scores on a split, and how far they would move on other images of the same kind."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.average_precision import Matches, average_precision
from coach_pipeline.contract.labels import Split
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.scores import Estimate, Z, wilson

RESAMPLES = 1000
_CELLS_AT_ONCE = 2_000_000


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


def scores(draws: NDArray[np.float64], model: Matches) -> tuple[Estimate, Estimate]:
    """Return AP and AP50, from one model's rows of `resample`.

    A split with few misses resamples to nearly the same score every time. So a score is never
    taken as surer than a plain share of its objects would be, at each of its IoU thresholds.
    """
    counts = model.objects.sum(axis=0)
    counts = counts[counts > 0]
    objects = len(counts) ** 2 / (1 / counts).sum() if len(counts) else 0  # Classes weigh alike.
    images = len(model.objects)
    return _estimate(draws[:, 0], images, 10 * objects), _estimate(draws[:, 1], images, objects)


def difference(ours: NDArray[np.float64], theirs: NDArray[np.float64], images: int) -> Estimate:
    """Return the difference in AP, on the same resamples."""
    return _estimate(ours[:, 0] - theirs[:, 0], images, None)


def _estimate(draws: NDArray[np.float64], images: int, max_trials: float | None) -> Estimate:
    value = float(draws[0])
    resampled = draws[1:][~np.isnan(draws[1:])]
    if math.isnan(value) or len(resampled) < 2:
        return Estimate(None if math.isnan(value) else value)
    z = Z + 2.4 / (images - 1)  # Near Student's t.
    variance = float(resampled.var()) * images / (images - 1)
    if max_trials is None:
        low = value - z * math.sqrt(variance)
        high = value + z * math.sqrt(variance)
    else:
        trials = value * (1 - value) / variance if variance > 1e-12 else 0
        low, high = wilson(value, min(trials if trials > 1e-6 else images, max_trials), z)
    # AP runs high on few images, and higher again on a resample of them. Allow for as much.
    bias = float(resampled.mean()) - value
    least = -1 if max_trials is None else 0
    return Estimate(value, max(low - max(bias, 0), least), min(high - min(bias, 0), 1))


def resample(models: Sequence[Matches], count: int = RESAMPLES) -> NDArray[np.float64]:
    """Return (models, 1 + count, 2): AP and AP50 on the split, then on resamples of its images.

    One image gives no resamples, since all would be alike.
    """
    images = len(models[0].objects)
    weights = np.ones((1 + count * (images > 1), images), np.int32)
    random = np.random.default_rng(0)
    for row in weights[1:]:
        row[:] = np.bincount(random.integers(images, size=images), minlength=images)
    draws = np.empty((len(models), len(weights), 2))
    for model, its_draws in zip(models, draws, strict=True):
        step = max(_CELLS_AT_ONCE // max(int(np.bincount(model.labels, minlength=1).max()), 1), 1)
        for start in range(0, len(weights), step):
            ap = model.precision(weights[start : start + step])
            measured = (~np.isnan(ap[..., 0])).sum(axis=1, keepdims=True)
            overall = np.nansum(ap, axis=1) / np.where(measured, measured, np.nan)
            its_draws[start : start + step] = np.column_stack([overall.mean(axis=1), overall[:, 0]])
    return draws
