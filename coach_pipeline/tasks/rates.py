"""Escapes and false rejects: how often a model's verdicts are wrong, and whether that will do."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.labelled_parts import Verdicts
from coach_pipeline.tasks.options import KINDS, EvaluationOptions, Goal, rate_goal
from coach_pipeline.tasks.scores import Mistakes, Objection, Z, percent, share
from coach_pipeline.tasks.thresholds import MIN_PARTS, Calibration

_MIN_FALSE_REJECTS = 3  # Among a handful of good parts, one or two are chance.
_NAMED = 10  # Images, in one sentence.
_ADVICE = {
    "escapes": "Add images of the defects that it passes, or check their labels.",
    "false_rejects": "Add good images like those that it rejects, or ask for less of escapes.",
}

Counts = Mapping[str, Mistakes]


def rates_in(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the two rates from metrics.json: those of `test`, where it has such parts."""
    rates = {}
    for name in KINDS:
        on_test = metrics.get(_metric(name, "test_"))
        rates[name] = metrics.get(_metric(name)) if on_test is None else on_test
    return rates


def _metric(name: str, prefix: str = "") -> str:
    return f"{prefix}{name.removesuffix('s')}_rate"


def add_verdicts(
    assessment: Assessment,
    own: Verdicts,
    on_test: Verdicts | None,
    options: EvaluationOptions,
    knows_good_parts: bool,
    calibration: Calibration | None = None,
) -> None:
    """Make the two rates the headline, and put them before the gate."""
    splits = {"": own.mistakes()} | ({"test": on_test.mistakes()} if on_test else {})
    assessment.verdicts = every = Verdicts.joined([own, *filter(None, [on_test])])
    pooled = every.mistakes()
    goal = Goal.parse(options.goal)
    knows_good_parts |= pooled["false_rejects"].parts >= MIN_PARTS
    if knows_good_parts:
        assessment.scores = assessment.scores.model_copy(update={"mistakes": pooled})
    headlines = []
    for split, counts in splits.items():
        assessment.summary.values.update(_values(counts, split and f"{split}_"))
        headlines.append(_headline(counts, split, has_test=on_test is not None))
        assessment.objections += _missed_goals(counts, goal, split)
        if knows_good_parts:
            judged = counts if split or not calibration else _with_train(counts, calibration)
            assessment.objections += _over_the_limits(judged, options, split)
    assessment.objections += _unmeasurable_goals(pooled, goal)
    assessment.objections += _always_wrong(pooled, goal)
    if every.errors:
        assessment.findings.append(
            f"{len(every.errors):,} good part(s) get `error`, such as {every.errors[0]}"
        )
    doubts = list(_doubts(pooled, goal))
    assessment.findings = [*filter(None, headlines[::-1]), *assessment.findings, *doubts]
    assessment.is_sure &= not doubts and not (goal.escapes is None and pooled["escapes"].wrong)


def add_calibration(assessment: Assessment, calibration: Calibration) -> None:
    """Say what to expect of the threshold, and name the good images that look faulty."""
    left_out = calibration.look_faulty
    if expected := calibration.expected_false_rejects:
        assessment.summary.values.update(
            expected_false_rejects_low=expected.low, expected_false_rejects_high=expected.high
        )
        assessment.findings.append(
            f"Expect it to reject at most {expected.high:.0%} of new good parts that are made and "
            "lit as these were."
        )
    if left_out:
        names = ", ".join(sample.file_name for sample in left_out[:_NAMED])
        more = f", and {len(left_out) - _NAMED:,} more" if len(left_out) > _NAMED else ""
        assessment.findings.append(
            f"{len(left_out):,} image(s) are filed as good but look faulty, so they were left out: "
            f"{names}{more}."
        )
        rows: list[dict[str, Value]] = [{"looks_faulty": one.file_name} for one in left_out]
        assessment.summary.tables["left_out"] = rows


def _with_train(counts: Counts, calibration: Calibration) -> Counts:
    """Add the cross-validated good parts of train, as valid alone has too few to go by."""
    own = counts["false_rejects"]
    more = calibration.on_train
    return {**counts, "false_rejects": Mistakes(own.wrong + more.wrong, own.parts + more.parts)}


def _values(counts: Counts, prefix: str) -> dict[str, Value]:
    return {_metric(name, prefix): mistakes.rate for name, mistakes in counts.items()}


def _clause(name: str, mistakes: Mistakes) -> str:
    verb, kind = KINDS[name]
    return f"{verb} {percent(share(*mistakes))} of {mistakes.parts:,} {kind} parts"


def _headline(counts: Counts, split: str, has_test: bool) -> str:
    clauses = [_clause(name, one) for name, one in counts.items() if one.parts]
    if not clauses:
        return ""
    subject = f"On {split or 'valid'}, it" if has_test else "It"
    return f"{subject} {', and '.join(clauses)}."


def _on(split: str) -> str:
    return f" on {split}" if split else ""


def _missed_goals(counts: Counts, goal: Goal, split: str) -> Iterator[Objection]:
    for name, most in goal.for_parts.items():
        if (counts[name].rate or 0) > most:
            clause = _clause(name, counts[name])
            reason = f"It misses the goal {rate_goal(name, most)}{_on(split)}: it {clause}."
            yield Objection(reason, f"{_ADVICE[name]} Or relax the goal.", "missed_goal")


def _over_the_limits(counts: Counts, options: EvaluationOptions, split: str) -> Iterator[Objection]:
    """Yield an objection to each rate that no goal names, and that is too high to be of use."""
    named = Goal.parse(options.goal).for_parts
    for name, most in options.rate_limits.items():
        mistakes = counts[name]
        least = _MIN_FALSE_REJECTS if name == "false_rejects" else 1
        if name in named or mistakes.wrong < least or (mistakes.rate or 0) <= most:
            continue
        reason = f"It {_clause(name, mistakes)}{_on(split)}, over the limit of {100 * most:g}%."
        needed = rate_goal(name, min(math.ceil(20 * (mistakes.rate or 0)) / 20, 0.99))
        yield Objection(reason, f"{_ADVICE[name]} To accept that rate, set the goal `{needed}`.")


def _unmeasurable_goals(counts: Counts, goal: Goal) -> Iterator[Objection]:
    for name, most in goal.for_parts.items():
        if not counts[name].parts:
            wanted = rate_goal(name, most)
            _, kind = KINDS[name]
            reason = f"The goal {wanted} is not measurable, as there are no {kind} parts."
            yield Objection(reason, f"Add {kind} parts, or remove the goal.", "missed_goal")


def _always_wrong(counts: Counts, goal: Goal) -> Iterator[Objection]:
    """Yield an objection that holds even where a missed goal is allowed."""
    for name in goal.for_parts:
        if counts[name].wrong == counts[name].parts >= MIN_PARTS:
            verb, kind = KINDS[name]
            reason = f"It {verb} all {counts[name].parts:,} {kind} parts."
            yield Objection(reason, _ADVICE[name], "missed_class")


def _doubts(counts: Counts, goal: Goal) -> Iterator[str]:
    """Yield what keeps a model that passes the gate from being plainly good."""
    for name, (_, kind) in KINDS.items():
        rate = share(*counts[name])
        most = goal.for_parts.get(name)
        if rate.value is None:
            yield f"With no {kind} parts here, its {name.replace('_', ' ')} are not known."
        elif most is not None and rate.value <= most < (rate.high or 0):
            needed = f": that takes {math.ceil(Z**2 / most - Z**2):,} or more" if most else ""
            yield f"So few {kind} parts cannot confirm {rate_goal(name, most)}{needed}."
