"""Labels that are probably mistakes, by the model's account."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.average_precision import box_iou
from coach_pipeline.tasks.detection.mistakes import (
    FALSE_ALARM,
    LOOSE_BOX,
    RIGHT,
    WRONG_CLASS,
    ErrorAnalysis,
)

MAX_SUSPECTS = 500
_LABELLED = 0.3  # A detection that overlaps a label by this much is about that label.
_CONFIDENT = 0.05  # It must outscore this share of its class's right detections.
_RELIABLE = 0.9  # Only a model that nearly always sees a class can say that one is not there.
_COMPETENT = 0.5  # With less precision or recall, the model is likelier wrong than a label.
_ORDER = ("wrong class", "no label", "nothing there")


@dataclass(frozen=True)
class Suspect:
    kind: str
    image: int
    box_xywh: tuple[float, ...]
    labelled: int | None
    found: int | None
    score: float | None


def find_suspects(analysis: ErrorAnalysis, thresholds: Sequence[float]) -> list[Suspect]:
    """The likeliest first. Classes take turns, so one labelled only in part buries no other."""
    floors = np.array([_floor(analysis, *pair) for pair in enumerate(thresholds)])
    found = sorted(_contradictions(analysis, floors), key=lambda suspect: -(suspect.score or 0))
    turns: Counter[tuple[str, int | None]] = Counter()

    def rank(suspect: Suspect) -> tuple[float, int]:
        turns[suspect.kind, suspect.found] += 1
        return turns[suspect.kind, suspect.found], _ORDER.index(suspect.kind)

    return sorted([*found, *_unseen(analysis, floors)], key=rank)[:MAX_SUSPECTS]


def _floor(analysis: ErrorAnalysis, label: int, threshold: float) -> float:
    """The confidence from which a detection of that class may contradict a label."""
    own = analysis.matches.rows_of(label)
    scores, is_right = analysis.matches.scores[own], analysis.kinds[own] == RIGHT
    is_kept, objects = scores >= threshold, analysis.matches.objects[:, label].sum()
    if (is_right & is_kept).sum() < max(_COMPETENT * max(objects, is_kept.sum()), 1):
        return np.inf
    return max(float(np.quantile(scores[is_right], _CONFIDENT)), threshold)


def _contradictions(analysis: ErrorAnalysis, floors: NDArray[np.float64]) -> Iterator[Suspect]:
    matches = analysis.matches
    for image, rows in enumerate(analysis.rows_by_image):
        annotations = analysis.split.samples[image].annotations
        claimed: set[int] = set()  # By a detection with a higher score.
        boxes: list[Sequence[float]] = []
        for row in rows[matches.scores[rows] >= floors[matches.labels[rows]]].tolist():
            kind, place = analysis.kinds[row], int(analysis.targets[row])
            label, score = int(matches.labels[row]), float(matches.scores[row])
            box = tuple(matches.boxes_xywh[row].tolist())
            if kind == WRONG_CLASS and place not in claimed:
                truth = annotations[place]
                yield Suspect("wrong class", image, truth.box_xywh, truth.label, label, score)
            elif kind in (FALSE_ALARM, LOOSE_BOX) and analysis.overlaps[row] < _LABELLED:
                if not (box_iou([box], boxes) > _LABELLED).any():
                    yield Suspect("no label", image, box, None, label, score)
                boxes.append(box)
            if kind in (RIGHT, WRONG_CLASS):
                claimed.add(place)


def _unseen(analysis: ErrorAnalysis, floors: NDArray[np.float64]) -> Iterator[Suspect]:
    """Labels near which the model found nothing, at any confidence."""
    missed = []
    for image, rows in enumerate(analysis.rows_by_image):
        seen = set(analysis.targets[rows].tolist())
        for place, a in enumerate(analysis.split.samples[image].annotations):
            if place not in seen and not a.crowd:
                missed.append(Suspect("nothing there", image, a.box_xywh, a.label, None, None))
    counts, objects = Counter(s.labelled for s in missed), analysis.matches.objects.sum(axis=0)
    most = np.where(np.isfinite(floors), (1 - _RELIABLE) * objects, 0)
    return (s for s in missed if counts[s.labelled] <= most[s.labelled])
