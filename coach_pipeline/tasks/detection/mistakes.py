"""What kind of mistake each wrong detection is, and what they add up to at given thresholds."""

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


class ErrorAnalysis:
    """Neither a detection's kind nor the object that it is about depends on a threshold."""

    def __init__(self, split: Split, matches: Matches) -> None:
        self.split, self.matches = split, matches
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
        own, other = overlaps * is_own, overlaps * ~is_own
        is_wrong = (other.max(axis=1) >= _SAME_PLACE) & (own.max(axis=1) < _SAME_PLACE)
        is_loose = ~is_wrong & (own.max(axis=1) >= _NEAR) & (own.max(axis=1) < _SAME_PLACE)
        for chosen, kind, among in ((is_wrong, WRONG_CLASS, other), (is_loose, LOOSE_BOX, own)):
            self.kinds[rows[chosen]] = kind
            self.targets[rows[chosen]] = among[chosen].argmax(axis=1)

    def outcomes(self, image: int, thresholds: NDArray[np.float64]) -> Iterator["Outcome"]:
        """Each object has one: found, or else its top-scoring wrong match, or else a miss.

        Every other detection is a false alarm. report.js does the same for the gallery.
        """
        matches, annotations = self.matches, self.split.samples[image].annotations
        rows = self.rows_by_image[image]
        rows = rows[matches.scores[rows] >= thresholds[matches.labels[rows]]]
        left = {place for place, a in enumerate(annotations) if not a.crowd}
        for row in sorted(rows[self.kinds[rows] != CROWDED], key=lambda r: self.kinds[r] != RIGHT):
            found = int(matches.labels[row])
            if (place := int(self.targets[row])) in left:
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
    mistakes: list[Counter[tuple[int, int]]] = field(
        default_factory=list
    )  # (kind, class) by image.


def tally(analysis: ErrorAnalysis, thresholds: Sequence[float]) -> Tally:
    result, floors = Tally(), np.array(thresholds, np.float64)
    for image in range(len(analysis.split.samples)):
        result.mistakes.append(mistakes := Counter[tuple[int, int]]())
        for outcome in analysis.outcomes(image, floors):
            result.by_size[outcome.size, outcome.kind] += 1
            result.confusion[outcome.labelled, outcome.found] += 1
            if outcome.kind != RIGHT:
                label = outcome.found if outcome.labelled is None else outcome.labelled
                mistakes[outcome.kind, label or 0] += 1
    return result
