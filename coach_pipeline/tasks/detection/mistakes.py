"""The kind of mistake that each wrong detection is, and the labels that are probably mistakes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.average_precision import IN_A_CROWD, UNMATCHED, Matches, box_iou
from coach_pipeline.contract.labels import Split

KINDS = ("miss", "false alarm", "wrong class", "loose box", "right", "in a crowd")
MISS, FALSE_ALARM, WRONG_CLASS, LOOSE_BOX, RIGHT, CROWDED = range(len(KINDS))
SIZES = {"small": 32**2, "medium": 96**2, "large": float("inf")}  # COCO's, in square pixels.
_SAME_PLACE, _NEAR = 0.5, 0.1
MAX_SUSPECTS = 500
_LABELLED = 0.3  # A detection that overlaps a label by this much is about that label.
_CONFIDENT = 0.05  # It must outscore this share of its class's right detections.
_RELIABLE = 0.9  # Only a model that nearly always sees a class can say that one is not there.
_COMPETENT = 0.5  # With less precision or recall, the model is likelier wrong than a label.
_ORDER = ("wrong class", "no label", "nothing there")


class ErrorAnalysis:
    """Neither a detection's kind nor the object that it is about depends on a threshold."""

    def __init__(self, split: Split, matches: Matches) -> None:
        self.split = split
        self.matches = matches
        matched = matches.matched[:, 0]
        self.kinds = np.select([matched >= 0, matched == IN_A_CROWD], [RIGHT, CROWDED], FALSE_ALARM)
        self.targets = np.maximum(matched, UNMATCHED)  # Places among the image's annotations.
        self.overlaps = np.zeros(len(matched))  # Of a wrong one, the most with any label.
        order = np.lexsort((-matches.scores, matches.images))
        ends = matches.images[order].searchsorted(np.arange(1, len(split.samples)))
        self.rows_by_image: list[NDArray[np.intp]] = np.split(order, ends)[: len(split.samples)]
        for image, rows in enumerate(self.rows_by_image):
            self._classify(image, rows[matched[rows] == UNMATCHED])

    def _classify(self, image: int, rows: NDArray[np.intp]) -> None:
        annotations = self.split.samples[image].annotations
        if not (annotations and len(rows)):
            return
        overlaps = box_iou(self.matches.boxes_xywh[rows], [a.box_xywh for a in annotations])
        self.overlaps[rows] = overlaps.max(axis=1)
        overlaps[:, [a.crowd for a in annotations]] = 0
        is_own = self.matches.labels[rows, None] == [a.label for a in annotations]
        own = overlaps * is_own
        other = overlaps * ~is_own
        is_wrong = (other.max(axis=1) >= _SAME_PLACE) & (own.max(axis=1) < _SAME_PLACE)
        is_loose = ~is_wrong & (own.max(axis=1) >= _NEAR) & (own.max(axis=1) < _SAME_PLACE)
        for chosen, kind, among in ((is_wrong, WRONG_CLASS, other), (is_loose, LOOSE_BOX, own)):
            self.kinds[rows[chosen]] = kind
            self.targets[rows[chosen]] = among[chosen].argmax(axis=1)

    def outcomes(self, image: int, thresholds: NDArray[np.float64]) -> Iterator["Outcome"]:
        """Yield each object's outcome: found, or else its best wrong match, or else a miss.

        Every other detection is a false alarm. report.js does the same for the gallery.
        """
        matches = self.matches
        annotations = self.split.samples[image].annotations
        rows = self.rows_by_image[image]
        rows = rows[matches.scores[rows] >= thresholds[matches.labels[rows]]]
        left = {place for place, a in enumerate(annotations) if not a.crowd}
        for row in sorted(rows[self.kinds[rows] != CROWDED], key=lambda r: self.kinds[r] != RIGHT):
            found = int(matches.labels[row])
            place = int(self.targets[row])
            if place in left:
                left.remove(place)
                truth = annotations[place]
                yield Outcome(int(self.kinds[row]), truth.label, found, _size(truth.box_xywh))
            else:
                yield Outcome(FALSE_ALARM, None, found, _size(matches.boxes_xywh[row].tolist()))
        for truth in (annotations[place] for place in left):
            yield Outcome(MISS, truth.label, None, _size(truth.box_xywh))


@dataclass(frozen=True)
class Outcome:
    kind: int
    labelled: int | None
    found: int | None
    size: str


def _size(box_xywh: Sequence[float]) -> str:
    return next(name for name, most in SIZES.items() if box_xywh[2] * box_xywh[3] < most)


@dataclass
class Tally:
    by_size: Counter[tuple[str, int]] = field(default_factory=Counter)
    confusion: Counter[tuple[int | None, int | None]] = field(default_factory=Counter)
    # For each image, by kind and class.
    mistakes: list[Counter[tuple[int, int]]] = field(default_factory=list)


def tally(analysis: ErrorAnalysis, thresholds: Sequence[float]) -> Tally:
    result = Tally()
    floors = np.array(thresholds, np.float64)
    for image in range(len(analysis.split.samples)):
        mistakes = Counter[tuple[int, int]]()
        result.mistakes.append(mistakes)
        for outcome in analysis.outcomes(image, floors):
            result.by_size[outcome.size, outcome.kind] += 1
            result.confusion[outcome.labelled, outcome.found] += 1
            if outcome.kind != RIGHT:
                label = outcome.found if outcome.labelled is None else outcome.labelled
                mistakes[outcome.kind, label or 0] += 1
    return result


@dataclass(frozen=True)
class Suspect:
    kind: str
    image: int
    box_xywh: tuple[float, ...]
    labelled: int | None
    found: int | None
    score: float | None


def find_suspects(analysis: ErrorAnalysis, thresholds: Sequence[float]) -> list[Suspect]:
    """Return the likeliest label mistakes first. Classes take turns, so none buries another."""
    floors = np.array([_floor(analysis, *pair) for pair in enumerate(thresholds)])
    found = sorted(_contradictions(analysis, floors), key=lambda suspect: -(suspect.score or 0))
    turns: Counter[tuple[str, int | None]] = Counter()

    def rank(suspect: Suspect) -> tuple[float, int]:
        turns[suspect.kind, suspect.found] += 1
        return turns[suspect.kind, suspect.found], _ORDER.index(suspect.kind)

    return sorted([*found, *_unseen(analysis, floors)], key=rank)[:MAX_SUSPECTS]


def _floor(analysis: ErrorAnalysis, label: int, threshold: float) -> float:
    """Return the confidence from which a detection of that class may contradict a label."""
    own = analysis.matches.rows_of(label)
    scores = analysis.matches.scores[own]
    is_right = analysis.kinds[own] == RIGHT
    is_kept = scores >= threshold
    objects = analysis.matches.objects[:, label].sum()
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
            kind = analysis.kinds[row]
            place = int(analysis.targets[row])
            label = int(matches.labels[row])
            score = float(matches.scores[row])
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
    """Yield the labels near which the model found nothing, at any confidence."""
    missed = []
    for image, rows in enumerate(analysis.rows_by_image):
        seen = set(analysis.targets[rows].tolist())
        for place, a in enumerate(analysis.split.samples[image].annotations):
            if place not in seen and not a.crowd:
                missed.append(Suspect("nothing there", image, a.box_xywh, a.label, None, None))
    counts = Counter(s.labelled for s in missed)
    objects = analysis.matches.objects.sum(axis=0)
    most = np.where(np.isfinite(floors), (1 - _RELIABLE) * objects, 0)
    return (s for s in missed if counts[s.labelled] <= most[s.labelled])
