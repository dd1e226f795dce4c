"""COCO average precision. It equals pycocotools', and can weigh each image, for the bootstrap."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from pydantic import BaseModel

from coach_pipeline.contract.labels import Sample, Split

Kind = Literal["bbox", "segm"]
Result = Mapping[str, Any]

IOU_THRESHOLDS: list[float] = np.linspace(0.5, 0.95, 10).tolist()
UNMATCHED, IN_A_CROWD = -1, -2
_RECALLS = np.linspace(0, 1, 101)


class Score(BaseModel):
    """None means not measurable: there was nothing to find."""

    ap: float | None
    ap50: float | None


def average_precision(
    split: Split, results: Iterable[Result], kind: Kind = "bbox"
) -> tuple[Score, list[Score]]:
    """Score COCO results overall and per class."""
    (ap,) = Matches(split, results, kind).precision()
    return _score(ap), [_score(row[None]) for row in ap]


def epoch_metrics(split: Split, results: list[Any], with_masks: bool = False) -> dict[str, float]:
    """Score COCO results for the training loop, with 0 for what cannot be measured."""
    boxes, _ = average_precision(split, results)
    metrics = {"ap": boxes.ap, "ap50": boxes.ap50}
    if with_masks:
        masks, _ = average_precision(split, results, "segm")
        metrics |= {"mask_ap": masks.ap, "mask_ap50": masks.ap50}
    return {name: value or 0.0 for name, value in metrics.items()}


class Matches:
    """One row for each result, by class and then by falling score."""

    def __init__(self, split: Split, results: Iterable[Result], kind: Kind = "bbox") -> None:
        samples = split.samples
        image_of = {sample.id: image for image, sample in enumerate(samples)}
        label_of = {id_: label for label, id_ in enumerate(split.category_ids)}
        groups: dict[tuple[int, int], list[Result]] = defaultdict(list)
        for result in results:
            groups[image_of[result["image_id"]], label_of[result["category_id"]]].append(result)

        # An object with no mask is left out of mask AP.
        self.objects = np.zeros((len(samples), len(split.category_ids)), np.int64)
        for image, sample in enumerate(samples):
            for a in sample.annotations:
                self.objects[image, a.label] += not a.crowd and (kind == "bbox" or bool(a.mask))

        def by_id(key: tuple[int, int]) -> tuple[bool, Any]:
            # pycocotools breaks ties between scores in order of image id.
            id_ = samples[key[0]].id
            return isinstance(id_, str), id_

        kept = []
        keys = []
        matched = [np.empty((0, len(IOU_THRESHOLDS)), np.int32)]
        limit = split.detection_limit
        for key in sorted(groups, key=by_id):
            best = sorted(groups[key], key=lambda result: -result["score"])[:limit]
            kept += best
            keys += [key] * len(best)
            matched.append(_match(best, samples[key[0]], key[1], kind))
        images, labels = np.array(keys, np.int64).reshape(-1, 2).T
        scores = np.array([result["score"] for result in kept], np.float64)
        order = np.lexsort((-scores, labels))
        self.images = images[order]
        self.labels = labels[order]
        self.scores = scores[order]
        self.boxes_xywh = np.array([r["bbox"] for r in kept], np.float64).reshape(-1, 4)[order]
        # For each IoU threshold: a place among the image's annotations, UNMATCHED or IN_A_CROWD.
        self.matched = np.concatenate(matched)[order]

    def rows_of(self, label: int) -> slice:
        return slice(*self.labels.searchsorted([label, label + 1]).tolist())

    def precision(self, weights: NDArray[np.int32] | None = None) -> NDArray[np.float64]:
        """Return AP as (draws, classes, IoU thresholds), with NaN where there is nothing to find.

        `weights` is (draws, images): how often each image counts.
        """
        weights = np.ones((1, len(self.objects)), np.int32) if weights is None else weights
        objects = (weights.astype(np.float64) @ self.objects).astype(np.int64)
        ap = np.full((*objects.shape, len(IOU_THRESHOLDS)), np.nan)
        for label in np.flatnonzero(objects.any(axis=0)).tolist():
            rows = self.rows_of(label)
            counted = weights.take(self.images[rows], axis=1)
            so_far = counted.cumsum(axis=1, dtype=np.int32)
            needed = _needed(objects[:, label])
            for column, matched in enumerate(self.matched[rows].T):
                ap[:, label, column] = _average(counted, so_far, matched, needed)
        ap[objects == 0] = np.nan
        return ap


def _match(found: Sequence[Result], sample: Sample, label: int, kind: Kind) -> NDArray[np.int32]:
    """Give each result, by falling score, the free object that it overlaps most, or a crowd."""
    matched = np.full((len(found), len(IOU_THRESHOLDS)), UNMATCHED, np.int32)
    truth = {
        place: a
        for place, a in enumerate(sample.annotations)
        if a.label == label and (kind == "bbox" or a.mask)
    }
    if not truth:
        return matched
    crowds = [a.crowd for a in truth.values()]
    places = list(truth)
    if kind == "bbox":
        overlaps = box_iou([r["bbox"] for r in found], [a.box_xywh for a in truth.values()], crowds)
    else:
        masks = [a.mask for a in truth.values()]
        overlaps = coco_mask.iou([r["segmentation"] for r in found], masks, crowds)
    candidates = defaultdict(list)
    for row, column in np.argwhere(overlaps >= IOU_THRESHOLDS[0]).tolist():
        candidates[row].append((not crowds[column], float(overlaps[row, column]), places[column]))
    taken: set[tuple[int, int]] = set()
    for row, choices in candidates.items():
        choices.sort(reverse=True)
        for column, least in enumerate(IOU_THRESHOLDS):
            for is_single, overlap, place in choices:
                if overlap >= least and (column, place) not in taken:
                    matched[row, column] = place if is_single else IN_A_CROWD
                    if is_single:
                        taken.add((column, place))
                    break
    return matched


def box_iou(found: Any, truth: Any, crowds: Sequence[bool] | None = None) -> NDArray[np.float64]:
    """Return (found, truth), for boxes as left, top, width and height."""
    ours, theirs = (np.array(boxes, np.float64).reshape(-1, 4) for boxes in (found, truth))
    overlaps = coco_mask.iou(ours, theirs, crowds or [False] * len(theirs))
    return np.array(overlaps, np.float64).reshape(len(ours), len(theirs))


def _needed(objects: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the fewest hits that reach each recall, dividing exactly as pycocotools does."""
    total = np.maximum(objects, 1)[:, None]
    hits = np.floor(_RECALLS * total).astype(np.int64)
    return np.asarray(hits + (hits / total < _RECALLS))


def _average(
    counted: NDArray[np.int32],
    so_far: NDArray[np.int32],
    matched: NDArray[np.int32],
    needed: NDArray[np.int64],
) -> NDArray[np.float64]:
    """Average the precision over the recalls. Only a hit can raise it, so only hits count."""
    (hits,) = (matched >= 0).nonzero()
    (ignored,) = (matched == IN_A_CROWD).nonzero()
    right = counted.take(hits, axis=1).cumsum(axis=1, dtype=np.int32)
    tried = so_far.take(hits, axis=1)
    if len(ignored):
        in_crowds = np.pad(counted.take(ignored, axis=1).cumsum(axis=1), ((0, 0), (1, 0)))
        tried = tried - in_crowds.take(ignored.searchsorted(hits), axis=1)
    precision = np.zeros((len(counted), len(hits) + 1))  # The last is for recalls never reached.
    np.divide(right, np.maximum(tried, 1), out=precision[:, :-1])
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    reached = np.array([row.searchsorted(hits) for row, hits in zip(right, needed, strict=True)])
    return np.asarray(np.take_along_axis(envelope, reached, axis=1).mean(axis=1))


def _score(ap: NDArray[np.float64]) -> Score:
    measured = ap[~np.isnan(ap[:, 0])]
    if not len(measured):
        return Score(ap=None, ap50=None)
    return Score(ap=measured.mean(), ap50=measured[:, 0].mean())
