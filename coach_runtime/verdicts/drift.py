"""Compares some images with a profile, and says in plain words what has changed.

A change must be both too large to ignore and too consistent to be chance. Its score is the lesser
of the two, each over its limit, so 1 or more is an alarm.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

from coach_runtime.verdicts.frames import Floats
from coach_runtime.verdicts.profile import Measured, Profile, Table, as_table

PARTS = 50  # In each window that the server compares.
CALM_WINDOWS = 3  # So many without drift end an alarm, so that a borderline one comes only once.
MIN_IMAGES = 20
_MIN_KNOWN = 8
_SURE_SHIFT, _SURE_COUNT = 3.5, 2.75  # In standard errors.
# For each measure: the least change of its logarithm that counts, and what less and more mean.
_SHIFTS = {
    "brightness": (0.12, "darker", "brighter"),
    "contrast": (0.25, "lower in contrast", "higher in contrast"),
    "sharpness": (0.15, "blurred", "sharper or noisier"),
}
_BETWEEN_BATCHES = 2  # A change must also be this many times the gap between train and valid.
_MAX_WIDENING = 3  # But a wide gap must not hide every change.
_NOVEL_RATE = 0.025
_MIN_SHARE = 0.1
_SIZE_MARGIN = 1.1
_DOUBTFUL = 0.1  # A score this near to the threshold, as a share of the way to 0 or 1.
_TRIMMED = 5  # Percent at each end, so that a few bad frames move no mean.


@dataclass(frozen=True)
class Change:
    kind: str
    score: float
    message: str


@dataclass(frozen=True)
class Drift:
    images: int
    signals: list[Change] = field(default_factory=list)  # Strongest first. Empty if too few.
    novelty: Floats = field(default_factory=lambda: np.zeros(0, np.float32))  # Of each image.
    too_few: str = ""

    @property
    def changes(self) -> list[Change]:
        return [signal for signal in self.signals if signal.score >= 1]

    @property
    def score(self) -> float:
        return self.signals[0].score if self.signals else math.nan

    @property
    def message(self) -> str:
        said = " ".join(change.message for change in self.changes)
        return self.too_few or said or "The images are like those that the model was trained on."

    def to_dict(self) -> dict[str, Any]:
        return {
            "drifted": bool(self.changes),
            "score": round(self.score, 3) if self.signals else None,
            "message": self.message,
            "changes": [change.kind for change in self.changes],
            "images": self.images,
        }


def compare(
    profile: Profile, measured: Sequence[Measured], scoring: str, threshold: float
) -> Drift:
    """Return how the images differ. `scoring` and `threshold` are the scoring model's."""
    count = len(measured)
    known = len(profile)
    novelty = profile.novelty(measured)
    if count < MIN_IMAGES:
        reason = f"{count} image(s) are too few to tell. It takes {MIN_IMAGES}."
        return Drift(count, [], novelty, reason)
    if known < _MIN_KNOWN:
        return Drift(count, [], novelty, f"The model knows {known} image(s), too few to tell.")
    table = as_table(measured)
    signals = [*_shifts(profile, table), _sizes(profile, table)]
    is_novel = profile.neighbours.are_novel(profile.points(measured))
    sentence = "{} are unlike anything seen in training."
    signals.append(_excess("unlike anything seen", is_novel, _NOVEL_RATE * known, known, sentence))
    if scoring == profile.scoring:
        signals += _scores(profile.held_out("score"), table["score"], threshold)
    return Drift(count, sorted(signals, key=lambda signal: -signal.score), novelty)


def doubt(scores: Floats, threshold: float) -> Floats:
    """Return 1 for a score at the threshold, and 0 at either end."""
    room = np.where(scores < threshold, threshold, 1 - threshold).clip(min=1e-6)
    return np.asarray(1 - abs(scores - threshold) / room, np.float32)


def _shifts(profile: Profile, table: Table) -> Iterator[Change]:
    """Yield each measure's shift, which counts only if it is one way from both train and valid.

    Train may be augmented, and valid be one batch.
    """
    for name, (least, less, more) in _SHIFTS.items():
        splits = profile.train(name), profile.held_out(name)
        groups = [one for one in splits if len(one) >= _MIN_KNOWN] or [profile.table[name]]
        ours, ours_error = _mean_and_error(table[name])
        theirs = [_mean_and_error(group) for group in groups]
        gaps = [ours - mean for mean, _ in theirs]
        gap = min(gaps, key=abs) if min(gaps) * max(gaps) > 0 else 0.0
        least = min(max(least, _BETWEEN_BATCHES * (max(gaps) - min(gaps))), _MAX_WIDENING * least)
        mean, error = _mean_and_error(np.concatenate(groups))
        z_score = abs(ours - mean) / math.hypot(ours_error, error, 1e-6)
        kind, way = (less, "lower") if gap < 0 else (more, "higher")
        percent = abs(math.expm1(ours - mean))
        message = f"The images are {kind}: their {name} is {percent:.0%} {way}."
        yield Change(kind, min(abs(gap) / least, z_score / _SURE_SHIFT), message)


def _mean_and_error(values: Floats) -> tuple[float, float]:
    kept = values.clip(*np.percentile(values, [_TRIMMED, 100 - _TRIMMED]))
    return float(kept.mean()), float(kept.std()) / math.sqrt(len(kept)) / (1 - _TRIMMED / 50)


def _sizes(profile: Profile, table: Table) -> Change:
    known, sizes = (np.column_stack([t["width"], t["height"]]) for t in (profile.table, table))
    least = known.min(axis=0)
    most = known.max(axis=0)
    is_odd = ((sizes < least / _SIZE_MARGIN) | (sizes > most * _SIZE_MARGIN)).any(axis=1)
    seen = " to ".join(dict.fromkeys("{:.0f} x {:.0f}".format(*size) for size in (least, most)))
    example = "{:.0f} x {:.0f}".format(*sizes[is_odd.argmax()])
    sentence = f"{{}} have another size, such as {example}. Training had {seen}."
    return _excess("another size", is_odd, 0, len(known), sentence)


def _scores(known: Floats, scores: Floats, threshold: float) -> Iterator[Change]:
    """Yield any rise in rejects or in doubt. A fall is no alarm: a line makes more good parts."""
    known = known[~np.isnan(known)]
    scores = scores[~np.isnan(scores)]
    if len(known) < _MIN_KNOWN:
        return
    before = known >= threshold
    now = scores >= threshold
    sentence = f"{{}} are rejected, against {before.mean():.0%} in validation."
    yield _excess("more rejects", now, int(before.sum()), len(known), sentence)
    before, now = (doubt(some, threshold) > 1 - _DOUBTFUL for some in (known, scores))
    sentence = f"The model is unsure of {{}}, against {before.mean():.0%} in validation."
    yield _excess("less confident", now, int(before.sum()), len(known), sentence)


def _excess(kind: str, flags: Any, before: float, of: int, sentence: str) -> Change:
    """Score how many more are flagged than `before` in `of` predicts, by a beta-binomial tail."""
    count = int(flags.sum())
    total = len(flags)
    a = before + 0.5
    b = of - before + 0.5

    def log_beta(x: float, y: float) -> float:
        return math.lgamma(x) + math.lgamma(y) - math.lgamma(x + y)

    chance = sum(
        math.exp(log_beta(k + a, total - k + b) - log_beta(a, b) - log_beta(k + 1, total - k + 1))
        / (total + 1)
        for k in range(count, total + 1)
    )
    z_score = -NormalDist().inv_cdf(min(max(chance, 1e-300), 0.5))
    size = max(count / max(total, 1) - before / of, 0) / _MIN_SHARE
    score = abs(min(size, z_score / _SURE_COUNT))
    return Change(kind, score, sentence.format(f"{count} of {total} images"))
