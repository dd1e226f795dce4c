"""Turns a dense detector's outputs, one candidate for each point of a grid, into detections."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.images.detections import EMBEDDING, Detections
from coach_runtime.images.masks import Component, encode_window
from coach_runtime.models.detector_graph import ModelClass, Outputs

# For one image: (points, classes), (points, 4) as corners from 0 to 1, and with masks,
# (points, k) and (k, height, width). A mask's logits are its coefficients times the prototypes.
OUTPUTS = ("scores", "boxes", "coefficients", "prototypes")
UNKNOWN_HEATMAP = "unknown_heatmap"  # (rows, columns), from a model that has seen good parts.
UNKNOWN_SCORES = "unknown_scores"  # In its manifest: the peaks of that map on unseen images.
# Below these is background, whatever confidence is asked for. Each mask takes a millisecond.
_MIN_SCORE, _MIN_SCORE_WITH_MASKS = 0.01, 0.03
_SAME_OBJECT = 0.5  # IoU.
_VOTES = 0.6  # Suppressed boxes with this IoU help to place the one that is kept.
MASK_MARGIN = 0.1  # How far a mask that sets its own box may reach past the predicted one.
MASK_LOGIT = 0.0  # Where a mask ends. A model's manifest states it.
FIRST_MASK_LOGIT = -0.5  # That of the first release, whose masks were learnt on whole cells.
_PIECE = 0.6  # The share of the smaller of two masks that the other covers.
_PIECE_DECAY = 0.6
_SAME_MASK = 0.7  # IoU.


class _Object(NamedTuple):
    row: int
    score: float
    box: NDArray[np.float32]
    mask: Component | None = None


def decode(
    outputs: Outputs,
    classes: Sequence[ModelClass],
    thresholds: Sequence[float],
    limit: int,
    size_wh: tuple[int, int],
    boxes_from_masks: bool = False,
    mask_logit: float = MASK_LOGIT,
) -> Detections:
    """Return one image's detections. Each column of the scores has a class and a threshold."""
    has_masks = "prototypes" in outputs
    least = _MIN_SCORE_WITH_MASKS if has_masks else _MIN_SCORE
    floors = np.maximum(np.array(thresholds, np.float32), least)
    # Weaker candidates vote too, so that a box does not depend on the threshold.
    points, columns = np.nonzero(outputs["scores"] >= np.maximum(floors / 2, least))
    scores = outputs["scores"][points, columns]
    order = np.argsort(-scores, kind="stable")
    points = points[order]
    columns = columns[order]
    scores = scores[order]
    boxes = outputs["boxes"][points].clip(0, 1) * np.array(size_wh * 2, np.float32)
    objects = _non_max_suppression(boxes, scores, columns, scores >= floors[columns])

    def with_mask(one: _Object) -> _Object:
        coefficients = outputs["coefficients"][points[one.row]]
        margin = MASK_MARGIN * boxes_from_masks
        masked = _with_mask(one, coefficients, outputs["prototypes"], margin, mask_logit, size_wh)
        return _fitted(masked) if boxes_from_masks else masked

    if has_masks:
        ranked = _ranked(objects, with_mask, columns, suppresses=boxes_from_masks)
        floors = np.maximum(np.array(thresholds, np.float32), _MIN_SCORE)
        objects = (one for one in ranked if one.score >= floors[columns[one.row]])
    kept = list(islice(objects, limit))
    rows = np.array([one.row for one in kept], np.intp)
    found = [classes[column] for column in columns[rows]]
    masks = [one.mask for one in kept if one.mask]
    rles = (encode_window(one.mask, (one.left, one.top), size_wh) for one in masks)
    return Detections(
        boxes=np.array([one.box for one in kept], np.float32).reshape(-1, 4),
        scores=np.array([one.score for one in kept], np.float32),
        labels=np.array([class_.name for class_ in found], dtype=np.str_),
        category_ids=tuple(class_.id for class_ in found),
        image_size_wh=size_wh,
        mask_rles=tuple(rles) if has_masks else None,
        embedding=outputs.get(EMBEDDING),
        unknown_map=outputs.get(UNKNOWN_HEATMAP),
    )


def _non_max_suppression(
    boxes: NDArray[np.float32],
    scores: NDArray[np.float32],
    labels: NDArray[np.intp],
    may_lead: NDArray[np.bool_],
) -> Iterator[_Object]:
    """Yield each class's boxes that no surer one overlaps. The rows must be by falling score."""
    left, top, right, bottom = np.ascontiguousarray(boxes.T)
    areas = (right - left) * (bottom - top)
    free = (right > left) & (bottom > top)
    peers = {label: np.flatnonzero(labels == label) for label in np.unique(labels).tolist()}
    for row in np.flatnonzero(may_lead).tolist():
        if not free[row]:
            continue
        others = peers[labels[row]]
        width = np.minimum(right[others], right[row]) - np.maximum(left[others], left[row])
        is_near = (width > 0) & free[others]
        others = others[is_near]
        width = width[is_near]
        height = np.minimum(bottom[others], bottom[row]) - np.maximum(top[others], top[row])
        overlap = width * height.clip(min=0)
        iou = overlap / (areas[others] + areas[row] - overlap)
        voters = others[(iou >= _VOTES) & (scores[others] >= scores[row] / 2)]
        free[others[iou > _SAME_OBJECT]] = False
        yield _Object(row, scores[row], scores[voters] @ boxes[voters] / scores[voters].sum())


def _with_mask(
    one: _Object,
    coefficients: NDArray[np.float32],
    prototypes: NDArray[np.float32],
    margin: float,
    mask_logit: float,
    size_wh: tuple[int, int],
) -> _Object:
    """Add the mask in and around the box. A vague mask lowers the score, as in SOLOv2."""
    box = one.box
    reach = margin * (box[2:] - box[:2])
    cells = np.array(prototypes.shape[:0:-1])
    corner = (box[:2] - reach).round().clip(0, np.subtract(size_wh, 1)).astype(int)
    end = (box[2:] + reach).round().clip(corner + 1, size_wh).astype(int)
    window = np.array([corner, end]) * cells / size_wh
    first, last = (window + np.array([[-2], [3]])).astype(int).clip(0, cells)
    logits = np.tensordot(coefficients, prototypes[:, first[1] : last[1], first[0] : last[0]], 1)
    enlarged = Image.fromarray(logits).resize(
        (end - corner).tolist(), Image.Resampling.BILINEAR, tuple((window - first).ravel().tolist())
    )
    mask = np.asarray(enlarged) > mask_logit
    inside = logits[logits > mask_logit] if mask.any() else np.float32(mask_logit)
    maskness = np.mean(1 / (1 + np.exp(-inside)))
    outline = Component(int(corner[0]), int(corner[1]), mask)
    return one._replace(score=one.score * maskness**2, mask=outline)


def _fitted(one: _Object) -> _Object:
    """Shrink the box to its mask, unless that is empty."""
    assert one.mask
    left, top, mask = one.mask
    columns, rows = (np.flatnonzero(mask.any(axis=axis)) for axis in (0, 1))
    if not len(rows):
        return one
    tight = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    fitted = Component(left + int(columns[0]), top + int(rows[0]), tight)
    return one._replace(box=np.array(fitted.box, np.float32), mask=fitted)


def _ranked(
    objects: Iterator[_Object],
    with_mask: Callable[[_Object], _Object],
    labels: NDArray[np.intp],
    suppresses: bool,
) -> Iterator[_Object]:
    """Yield the objects by falling final score, computing each mask only once it could lead.

    If it `suppresses`, a repeated mask is dropped. A piece of a more confident mask, or one that
    holds it, is scored down: where one crack ends and the next begins is a matter of opinion.
    """
    kept: dict[int, list[Component]] = defaultdict(list)
    waiting: list[tuple[float, int, bool, _Object]] = []
    coming = next(objects, None)
    while coming or waiting:
        if coming and (not waiting or coming.score > -waiting[0][0]):
            one = with_mask(coming)
            coming = next(objects, None)
            heapq.heappush(waiting, (-one.score, one.row, False, one))
            continue
        *_, is_decayed, one = heapq.heappop(waiting)
        mask = one.mask
        assert mask
        others = kept[labels[one.row]]
        iou, covered = _overlaps(mask, others) if suppresses else (0, 0)
        if iou > _SAME_MASK:
            continue
        if covered > _PIECE and not is_decayed:
            one = one._replace(score=one.score * _PIECE_DECAY)
            heapq.heappush(waiting, (-one.score, one.row, True, one))
        else:
            others.append(mask)
            yield one


def _overlaps(mask: Component, others: Sequence[Component]) -> tuple[float, float]:
    """Return the highest IoU with another mask, and the most that is covered of the smaller."""
    iou = covered = 0.0
    for other in others:
        if shared := mask.overlap(other):
            areas = np.count_nonzero(mask.mask), np.count_nonzero(other.mask)
            iou = max(iou, shared / (sum(areas) - shared))
            covered = max(covered, shared / min(areas))
    return iou, covered
