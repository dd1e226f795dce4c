"""How often a model's verdicts on whole parts are wrong, and whether that meets the goals."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.errors import SettingsError, unknown_name
from coach_pipeline.reporting.summary import Value
from coach_pipeline.runtime.image_model import ImageModel
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.intervals import Z, percent, share
from coach_pipeline.tasks.options import Goal, RuleSettings
from coach_pipeline.tasks.scores import Estimate, Objection
from coach_pipeline.vision.labels import Split

_MIN_PARTS = 5  # With none right of so many, the interval lies below a half.
_KINDS = {"escapes": ("passes", "faulty"), "false_rejects": ("rejects", "good")}


@dataclass(frozen=True)
class Verdicts:
    """For each part of a split. One that gets `error` counts as rejected."""

    is_faulty: NDArray[np.bool_]
    is_rejected: NDArray[np.bool_]

    def with_frame_checks(self, model: ImageModel, split: Split) -> "Verdicts":
        is_error = [bool(model._fault(model._reader.opener(sample)())) for sample in split.samples]
        return Verdicts(self.is_faulty, self.is_rejected | is_error)

    def counts(self, name: str) -> tuple[int, int]:
        """The mistakes of that kind, and the parts on which one could be made."""
        among = self.is_faulty == (name == "escapes")
        return int((self.is_faulty != self.is_rejected)[among].sum()), int(among.sum())

    def rate(self, name: str) -> Estimate:
        return share(*self.counts(name))

    def values(self, prefix: str = "") -> dict[str, Value]:
        return {f"{prefix}{name[:-1]}_rate": self.rate(name).value for name in _KINDS}

    def meets(self, goal: Goal) -> bool:
        return all((self.rate(name).value or 0) <= most for name, most in goal.for_parts.items())

    def headline(self) -> str:
        rates = [
            f"{verb} {percent(self.rate(name))} of {total:,} {kind} parts"
            for name, (verb, kind) in _KINDS.items()
            if (total := self.counts(name)[1])
        ]
        return f"It {', and '.join(rates)}."

    def missed_goals(self, goal: Goal) -> Iterator[Objection]:
        for name, most in goal.for_parts.items():
            (verb, kind), rate, wanted = _KINDS[name], self.rate(name), _text(name, most)
            if rate.value is None:
                reason = f"The goal {wanted} is not measurable, as there are no {kind} parts."
                yield Objection(reason, f"Add {kind} parts, or remove the goal.", "missed_goal")
            elif rate.value > most:
                reason = f"It misses the goal {wanted}: it {verb} {percent(rate)} of {kind} parts."
                advice = "Train for longer or on more images, or relax the goal."
                yield Objection(reason, advice, "missed_goal")

    def always_wrong(self, advice: str) -> Iterator[Objection]:
        for name, (verb, kind) in _KINDS.items():
            wrong, total = self.counts(name)
            if wrong == total >= _MIN_PARTS:
                yield Objection(f"It {verb} all {total:,} {kind} parts.", advice, "missed_class")

    def doubts(self, goal: Goal) -> Iterator[str]:
        """What keeps a model that passes the gate from being plainly good."""
        for name, (_, kind) in _KINDS.items():
            rate, most = self.rate(name), goal.for_parts.get(name)
            if rate.value is None:
                yield f"With no {kind} parts here, its {name.replace('_', ' ')} are not known."
            elif most is not None and rate.value <= most < (rate.high or 0):
                needed = f": that takes {math.ceil(Z**2 / most - Z**2):,} or more" if most else ""
                yield f"So few {kind} parts cannot confirm {_text(name, most)}{needed}."
            elif most is None and rate.value and name == "escapes":
                yield "To pass fewer faulty parts, set a goal such as `escapes <= 1%`."


def _text(name: str, most: float) -> str:
    return f"{name} <= {100 * most:g}%"


def lead_with_verdicts(
    assessment: Assessment, own: Verdicts, on_test: Verdicts | None, goal: Goal
) -> None:
    """The two rates become the headline, and the goals for parts go before the gate."""
    headlines, doubts = [own.headline()], list(own.doubts(goal))
    assessment.summary.values.update(own.values())
    if on_test:
        assessment.summary.values.update(on_test.values("test_"))
        headlines.append(f"On test, i{on_test.headline()[1:]}")
    assessment.findings = [*headlines, *assessment.findings, *doubts]
    assessment.objections += own.missed_goals(goal)
    misses_on_test = on_test and (
        not on_test.meets(goal) or (goal.escapes is None and on_test.rate("escapes").value)
    )
    assessment.is_sure &= not doubts and not misses_on_test


def nearest_to_meet(
    goal: Goal, is_faulty: NDArray[np.bool_], scores: NDArray[np.float64], threshold: float
) -> float | None:
    """The threshold nearest to that one at which the goals for parts hold, if there is any."""
    edges = np.unique([0, *scores.clip(0, 1), 1])
    candidates = np.append((edges[1:] + edges[:-1]) / 2, threshold)
    meets = np.ones(len(candidates), np.bool_)
    for name, most in goal.for_parts.items():
        among = np.sort(scores[is_faulty == (name == "escapes")])
        passed = among.searchsorted(candidates)
        meets &= (passed if name == "escapes" else len(among) - passed) / max(len(among), 1) <= most
    return min(candidates[meets].tolist(), key=lambda one: abs(one - threshold), default=None)


def require_known_classes(rules: RuleSettings, classes: Sequence[str]) -> None:
    for name in (*rules.ignore, *rules.count):
        if name not in classes:
            raise SettingsError(f"In `rules`: {unknown_name('class', name, classes)}")
    if both := set(rules.ignore) & set(rules.count):
        raise SettingsError(f"In `rules`, {min(both)} is both ignored and counted. Choose one.")
    if set(rules.ignore) == set(classes):
        raise SettingsError("`rules` ignore every class, so every part would pass. Keep one.")
