"""The default rule: the fewest escapes that keep false rejects within a rate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from coach_pipeline.contract.cross_validation import MIN_SCORES, fit_log_normal
from coach_pipeline.contract.labels import Sample
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.scores import Estimate, Mistakes, Threshold, Z, wilson

Scores = NDArray[np.float64]
MIN_PARTS = 5  # Fewer of a kind say nothing of how its scores are spread.
_FRINGE = 0.01  # Good and faulty parts lie well apart if so many of each still leave a gap.
_BULK = 0.65  # The share of the distances, from the lowest, that their shape is taken from.
_LONG_TAIL = 1.33  # Their upper tail may be this many times as long as a log-normal's.
_NONE = Mistakes(0, 0)
_LEAST_RATE = 1e-3
_EDGE = 1e-4  # Keeps a score of 0 or 1 finite as a logit.


@dataclass(frozen=True)
class Calibration:
    """A model's thresholds, and what choosing them showed."""

    thresholds: dict[str, Threshold]
    expected_false_rejects: Estimate | None = None
    look_faulty: list[Sample] = field(default_factory=list)  # Filed as good, and left out.
    on_train: Mistakes = _NONE  # False rejects among the cross-validated training images.
    unknown_threshold: float | None = None


def unknown_threshold(good: Sequence[float], rate: float) -> float | None:
    """Return the threshold for unknown defects, if unseen parts were scored for them."""
    return default_threshold(good, [], rate).value if good else None


def default_threshold(
    good: ArrayLike,
    faulty: ArrayLike,
    rate: float,
    *,
    are_distances: bool = False,
    preferred: float | None = None,
) -> Threshold:
    """Choose from the scores of parts that the model has not seen.

    Distances from good parts have a known shape, which bounds how high the threshold may go. The
    `preferred` threshold stays if it lies between good and faulty parts that are well apart.
    """
    sound = _logits(good)
    defective = _logits(faulty)
    least = upper_quantile(sound, max(rate, _LEAST_RATE))
    reason = f"It is the lowest that rejects {100 * rate:g}% of {len(sound):,} unseen good parts."
    if are_distances and len(sound) >= MIN_SCORES:
        most = float(_logits(_ceiling(np.asarray(good), max(rate, _LEAST_RATE))))
        if most < least:
            least = most
            reason = (
                f"It is where the bulk of {len(sound):,} unseen good parts puts {100 * rate:g}% of "
                "them. Their highest scores lie too far out to be trusted."
            )
    if len(defective) >= MIN_PARTS:
        lowest_faulty = min(-upper_quantile(-defective, _FRINGE), float(defective.min()))
        highest_good = upper_quantile(sound, _FRINGE)
        between = min((highest_good + lowest_faulty) / 2, lowest_faulty - _EDGE)
        if preferred and highest_good < _logits(preferred) < lowest_faulty:
            between = float(_logits(preferred))
        if between > least:
            reason = "It lies between the good and the faulty parts, which are well apart."
            return Threshold(_probability(between), reason)
    return Threshold(_probability(least + _EDGE), reason)


def _ceiling(distances: Scores, rate: float) -> float:
    """Return the highest threshold that the bulk of the scores supports.

    Faint defects among the good images are no outliers one by one, but together they raise the top.
    """
    mean, spread = fit_log_normal(distances, _BULK)
    widening = _LONG_TAIL * (1 + 2 / len(distances))  # Few scores show their spread only roughly.
    return math.exp(mean + widening * spread * max(NormalDist().inv_cdf(1 - rate), 0))


def upper_quantile(values: Scores, share: float) -> float:
    """Return the value that `share` of new ones will exceed. The highest has no say in it."""
    ranked = np.sort(values)[::-1]
    rank = share * (len(ranked) + 1)
    if len(ranked) < 3:
        return float(ranked[0])
    if rank >= 2:
        return float(np.interp(rank, np.arange(1, len(ranked) + 1), ranked))
    # Beyond the second highest, follow an exponential tail that is fitted to the top third.
    tail = ranked[1 : max(len(ranked) // 3, 3)]
    excesses = tail[:-1] - tail[-1]
    scale = (excesses.sum() + excesses[0]) / len(excesses)
    return float(ranked[1] + scale * math.log(2 / rank))


def expected_false_rejects(
    good: ArrayLike, threshold: float, independent: float, left_out: int
) -> Estimate:
    """Return the share of new good parts that it will reject, with an upper bound.

    The scores are worth so many `independent` parts, as near-duplicates repeat each other. The
    bound allows for the images that were `left_out` being good after all.
    """
    scores = np.asarray(good)
    rejected = int((scores >= threshold).sum())
    at_worst = (rejected + left_out) / (len(scores) + left_out)
    return Estimate(rejected / len(scores), 0.0, wilson(at_worst, independent, Z)[1])


def nearest_to_meet(
    goal: Goal, is_faulty: NDArray[np.bool_], scores: Scores, threshold: float
) -> float | None:
    """Return the threshold nearest to that one at which the goals for parts hold, if any does."""
    edges = np.unique([0, *scores.clip(0, 1), 1])
    candidates = np.append((edges[1:] + edges[:-1]) / 2, threshold)
    meets = np.ones(len(candidates), np.bool_)
    for name, most in goal.for_parts.items():
        among = np.sort(scores[is_faulty == (name == "escapes")])
        passed = among.searchsorted(candidates)
        meets &= (passed if name == "escapes" else len(among) - passed) / max(len(among), 1) <= most
    return min(candidates[meets].tolist(), key=lambda one: abs(one - threshold), default=None)


def _logits(scores: ArrayLike) -> Scores:
    kept = np.asarray(scores, np.float64).clip(_EDGE, 1 - _EDGE)
    return np.asarray(np.log(kept / (1 - kept)))


def _probability(logit: float) -> float:
    return round(min(1 / (1 + math.exp(-logit)), 1 - _EDGE), 7)
