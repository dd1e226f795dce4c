"""Compares some images with a profile, and says in plain words what has changed.

A change must be both too large to ignore and too consistent to be chance. Its score is the lesser
of the two, each over its limit, so 1 or more is an alarm.

Like is compared with like: a line makes mostly good parts, and a dataset is often mostly faulty
ones. So the parts that pass are compared with the good parts that the model knows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coach_runtime.verdicts.frames import Floats
from coach_runtime.verdicts.profile import Measured, Profile, Table, as_table

PARTS = 50  # In each window that the server compares.
CALM_WINDOWS = 3  # So many without drift end an alarm, so that a borderline one comes only once.
NEXT_STEP = "Check the lamp, the lens, and that the right product is running."
MIN_IMAGES = 20
_MIN_KNOWN = 8
_SURE = 3.5  # In standard errors.
_SURE_NOVEL = 2.75  # Lower, as the limit of novelty has a margin of its own.
# For each measure: the least change of its logarithm that counts, how far images that vary may
# raise that limit, and what less and more mean.
_SHIFTS = {
    "brightness": (0.12, 0.22, "darker", "brighter"),
    "contrast": (0.25, 0.75, "lower in contrast", "higher in contrast"),
    "sharpness": (0.15, 0.45, "blurred", "sharper or noisier"),
}
_OVER_USUAL = 2  # Times the gap between train and valid, and times the known images' spread.
_FEW_GOOD = 0.2  # A share of valid.
_NOVEL_RATE = 0.025
_USUAL_SHARE = 0.15  # A healthy line may reject or doubt so many, however few valid had.
_MIN_SHARE = 0.1
_SIZE_MARGIN = 1.1
_DOUBTFUL = 0.1  # A score this near to the threshold, as a share of the way to 0 or 1.
_TRIMMED = 5  # Percent at each end, so that a few bad frames move no mean.

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Scoring:
    """How the model judges."""

    key: str  # Scores can be compared while it stays the same.
    threshold: float
    rejects_unknown: bool = False
    is_anomaly: bool = False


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


def compare(profile: Profile, measured: Sequence[Measured], scoring: Scoring) -> Drift:
    """Return how the images differ from the profile's."""
    count = len(measured)
    known = len(profile)
    novelty = profile.novelty(measured)
    if count < MIN_IMAGES:
        reason = f"{count} image(s) are too few to tell. It takes {MIN_IMAGES}."
        return Drift(count, [], novelty, reason)
    if known < _MIN_KNOWN:
        return Drift(count, [], novelty, f"The model knows {known} image(s), too few to tell.")
    table = as_table(measured)
    is_rejected = table["score"] >= scoring.threshold
    is_good = profile.are_good(scoring.threshold)
    signals = [*_shifts(profile, is_good, table, is_rejected), _sizes(profile, table)]
    if not _lacks_good_parts(is_good, is_rejected):
        signals.append(_novel(profile, is_good, measured, is_rejected, scoring))
    if scoring.key == profile.scoring:
        signals += _scores(profile.held_out("score"), table["score"], scoring)
    return Drift(count, sorted(signals, key=lambda signal: -signal.score), novelty)


def doubt(scores: Floats, threshold: float) -> Floats:
    """Return 1 for a score at the threshold, and 0 at either end."""
    room = np.where(scores < threshold, threshold, 1 - threshold).clip(min=1e-6)
    return np.asarray(1 - abs(scores - threshold) / room, np.float32)


def _lacks_good_parts(is_good: Flags, is_rejected: Flags) -> bool:
    """Tell whether most parts pass, while the model knows only faulty ones."""
    return bool(is_good.sum() < _MIN_KNOWN and is_rejected.mean() < 0.5)


def _shifts(profile: Profile, is_good: Flags, table: Table, is_rejected: Flags) -> Iterator[Change]:
    """Yield each measure's shift, which counts only if it is one way from both train and valid.

    Train may be augmented, and valid be one batch.
    """
    is_known, is_new = is_good, ~is_rejected
    if min(is_known.sum(), is_new.sum()) < _MIN_KNOWN:
        is_known, is_new = np.ones_like(is_known), np.ones_like(is_new)
    is_train = np.arange(len(profile)) < profile.trained
    splits = is_known & is_train, is_known & ~is_train
    chosen = [split for split in splits if split.sum() >= _MIN_KNOWN] or [is_known]
    for name, (least, widest, less, more) in _SHIFTS.items():
        if name != "brightness" and _lacks_good_parts(is_good, is_rejected):
            least = widest  # Defects change these themselves.
        groups = [profile.table[name][split] for split in chosen]
        ours, ours_error = _mean_and_error(table[name][is_new])
        theirs = [_mean_and_error(group) for group in groups]
        gaps = [ours - mean for mean, _ in theirs]
        gap = min(gaps, key=abs) if min(gaps) * max(gaps) > 0 else 0.0
        usual = max(max(gaps) - min(gaps), float(groups[0].std()))
        least = min(max(least, _OVER_USUAL * usual), widest)
        mean, error = _mean_and_error(np.concatenate(groups))
        z_score = abs(ours - mean) / math.hypot(ours_error, error, 1e-6)
        kind, way = (less, "lower") if gap < 0 else (more, "higher")
        percent = abs(math.expm1(ours - mean))
        message = f"The images are {kind}: their {name} is {percent:.0%} {way}."
        yield Change(kind, min(abs(gap) / least, z_score / _SURE), message)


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


def _novel(
    profile: Profile,
    is_good: Flags,
    measured: Sequence[Measured],
    is_rejected: Flags,
    scoring: Scoring,
) -> Change:
    """Score the share of images that are far from every known one."""
    # Good parts of one batch are always more like each other than like those of another, so
    # pairs count only among faulty ones.
    held_out = is_good[profile.trained :]
    in_pairs = bool(held_out.sum() < _FEW_GOOD * len(held_out) and is_rejected.mean() >= 0.5)
    is_novel = profile.neighbours.are_novel(profile.points(measured), in_pairs)
    usual, sure = _NOVEL_RATE, _SURE_NOVEL
    if scoring.rejects_unknown:
        # It has searched those that pass for anything new, and its false rejects are mostly novel.
        is_novel &= is_rejected
        usual, sure = _USUAL_SHARE, _SURE
    sentence = "{} are unlike anything seen in training."
    return _excess("unlike anything seen", is_novel, usual, len(profile), sentence, sure)


def _scores(known: Floats, scores: Floats, scoring: Scoring) -> Iterator[Change]:
    """Yield any rise in rejects or in doubt. A fall is no alarm: a line makes more good parts."""
    known = known[~np.isnan(known)]
    scores = scores[~np.isnan(scores)]
    if len(known) < _MIN_KNOWN:
        return

    def rise(kind: str, before: Flags, now: Flags, sentence: str) -> Change:
        share = float(before.mean())
        sentence += f", against {share:.0%} in validation."
        return _excess(kind, now, max(share, _USUAL_SHARE), len(known), sentence)

    threshold = scoring.threshold
    yield rise("more rejects", known >= threshold, scores >= threshold, "{} are rejected")
    if not scoring.is_anomaly:  # Its score is a distance, and most good parts lie near the limit.
        before, now = (doubt(some, threshold) > 1 - _DOUBTFUL for some in (known, scores))
        yield rise("less confident", before, now, "The model is unsure of {}")


def _excess(
    kind: str, flags: Flags, usual: float, of: int, sentence: str, sure: float = _SURE
) -> Change:
    """Score how many more are flagged than a share `usual` of `of` predicts, by a beta-binomial."""
    count = int(flags.sum())
    total = len(flags)
    a = usual * of + 0.5
    b = (1 - usual) * of + 0.5

    def log_beta(x: float, y: float) -> float:
        return math.lgamma(x) + math.lgamma(y) - math.lgamma(x + y)

    chance = sum(
        math.exp(log_beta(k + a, total - k + b) - log_beta(a, b) - log_beta(k + 1, total - k + 1))
        / (total + 1)
        for k in range(count, total + 1)
    )
    z_score = -NormalDist().inv_cdf(min(max(chance, 1e-300), 0.5))
    size = max(count / max(total, 1) - usual, 0) / _MIN_SHARE
    score = abs(min(size, z_score / sure))
    return Change(kind, score, sentence.format(f"{count} of {total} images"))
