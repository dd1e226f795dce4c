"""Escapes and false rejects: how often a model's verdicts are wrong, and whether that will do."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from coach_pipeline.reporting.conclusion import Rate, RateRow
from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.labelled_parts import Verdicts
from coach_pipeline.tasks.options import KINDS, EvaluationOptions, Goal, rate_goal
from coach_pipeline.tasks.scores import Mistakes, Objection, Z, share
from coach_pipeline.tasks.thresholds import MIN_PARTS, Calibration

_MIN_FALSE_REJECTS = 3  # Among a handful of good parts, one or two are chance.
_NAMED = 10  # Images, in one sentence.
_FEW = 15  # With no mistake among so many parts, the true rate may still be 20%.

Counts = Mapping[str, Mistakes]
Advice = Mapping[str, str]  # What lowers each rate.


def rates_in(metrics: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the two rates from metrics.json: those of `test`, where it has such parts."""
    rates = {}
    for name in KINDS:
        on_test = metrics.get(_metric(name, "test_"))
        rates[name] = metrics.get(_metric(name)) if on_test is None else on_test
    return rates


def _metric(name: str, prefix: str = "") -> str:
    return f"{prefix}{name.removesuffix('s')}_rate"


def add_rates(
    assessment: Assessment,
    options: EvaluationOptions,
    knows_good_parts: bool,
    calibration: Calibration | None = None,
    missed_kind: str | None = None,
) -> None:
    """Count the assessment's wrong verdicts, and put the two rates before the gate."""
    every = Verdicts.joined(list(assessment.verdicts.values()))
    pooled = every.mistakes()
    goal = Goal.parse(options.goal)
    advice = _advice(missed_kind)
    knows_good_parts |= pooled["false_rejects"].parts >= MIN_PARTS
    if knows_good_parts:
        assessment.scores = assessment.scores.model_copy(update={"mistakes": pooled})
    for place, (split, verdicts) in enumerate(assessment.verdicts.items()):
        counts: Counts = verdicts.mistakes()
        assessment.summary.values.update(_values(counts, "test_" if place else ""))
        assessment.objections += _missed_goals(counts, goal, split, advice)
        sources = dict.fromkeys(KINDS, split)
        if calibration and calibration.on_train.parts and not place:
            counts = _with_train(counts, calibration)
            sources["false_rejects"] = f"{split} and, cross-validated, train"
        if knows_good_parts:
            assessment.objections += _over_the_limits(counts, options, sources, advice)
    assessment.objections += _unmeasurable_goals(pooled, goal)
    assessment.objections += _always_wrong(pooled, goal, advice)
    if every.errors:
        assessment.findings.append(
            f"{len(every.errors):,} good part(s) get `error`, such as {every.errors[0]}"
        )
    known = _with_train(pooled, calibration) if calibration else pooled
    assessment.doubts[:0] = [
        *_unknown_rates(known),
        *_unwanted_rates(assessment.verdicts, options, advice),
        *_rough_rates(known, goal),
    ]


def rate_rows(by_split: Mapping[str, Verdicts], live: Verdicts | None) -> list[RateRow]:
    """Return the two rates, each beside the live model's on the same parts."""
    rows = []
    for name in KINDS if by_split else ():
        verb, kind = KINDS[name]
        split = _reported_split(by_split, name)
        own = by_split[split]
        theirs = _rate(live.on_the_parts_of(own), name, split) if live else None
        title = _words(name).capitalize()
        rows.append(RateRow(title, f"{kind} parts that it {verb}", _rate(own, name, split), theirs))
    return rows


def _reported_split(by_split: Mapping[str, Verdicts], name: str) -> str:
    """Return the split that a rate is given for, as `rates_in` chooses it."""
    measured = [split for split, one in by_split.items() if one.mistakes()[name].parts]
    return (measured or [*by_split])[-1]


def _rate(verdicts: Verdicts, name: str, split: str) -> Rate:
    wrong, parts = verdicts.mistakes()[name]
    if not parts:
        return Rate()
    _, kind = KINDS[name]
    rate = share(wrong, parts)
    count = f"{wrong:,} of {parts:,} {kind} parts in {split}"
    return Rate(f"{rate.value:.1%}", f"{rate.low:.1%} to {rate.high:.1%}", count)


def describe_expected(calibration: Calibration | None) -> str:
    """Say how many false rejects the threshold may give, if that is known."""
    expected = calibration and calibration.expected_false_rejects
    if not expected:
        return ""
    return (
        f"Going by the parts that chose the threshold, expect it to reject at most "
        f"{expected.high:.0%} of new good parts that are made and lit as these were."
    )


def add_calibration(assessment: Assessment, calibration: Calibration) -> None:
    """Record what to expect of the threshold, and name the good images that look faulty."""
    left_out = calibration.look_faulty
    if expected := calibration.expected_false_rejects:
        assessment.summary.values.update(
            expected_false_rejects_low=expected.low, expected_false_rejects_high=expected.high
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


def _advice(missed_kind: str | None) -> Advice:
    above_all = f", above all of {missed_kind}" if missed_kind else ""
    return {
        "escapes": f"Add faulty parts like those that it passes{above_all}, and train again.",
        "false_rejects": "Add good parts like those that it rejects, and train again.",
    }


def _with_train(counts: Counts, calibration: Calibration) -> Counts:
    """Add the cross-validated good parts of train, as valid alone has too few to go by."""
    own = counts["false_rejects"]
    more = calibration.on_train
    return {**counts, "false_rejects": Mistakes(own.wrong + more.wrong, own.parts + more.parts)}


def _values(counts: Counts, prefix: str) -> dict[str, Value]:
    return {_metric(name, prefix): mistakes.rate for name, mistakes in counts.items()}


def _words(name: str) -> str:
    return name.replace("_", " ")


def _clause(name: str, mistakes: Mistakes, split: str) -> str:
    verb, kind = KINDS[name]
    return f"{verb} {mistakes.wrong:,} of {mistakes.parts:,} {kind} parts in {split}"


def _missed_goals(counts: Counts, goal: Goal, split: str, advice: Advice) -> Iterator[Objection]:
    for name, most in goal.for_parts.items():
        if (counts[name].rate or 0) > most:
            clause = _clause(name, counts[name], split)
            reason = f"It misses the goal {rate_goal(name, most)}: it {clause}."
            yield Objection(reason, f"{advice[name]} Or relax the goal.", "missed_goal")


def _over_the_limits(
    counts: Counts, options: EvaluationOptions, sources: Mapping[str, str], advice: Advice
) -> Iterator[Objection]:
    """Yield an objection to each rate that no goal names, and that is too high to be of use."""
    named = Goal.parse(options.goal).for_parts
    for name, most in options.rate_limits.items():
        mistakes = counts[name]
        least = _MIN_FALSE_REJECTS if name == "false_rejects" else 1
        if name in named or mistakes.wrong < least or (mistakes.rate or 0) <= most:
            continue
        reason = f"It {_clause(name, mistakes, sources[name])}, over the limit of {100 * most:g}%."
        needed = rate_goal(name, min(math.ceil(20 * (mistakes.rate or 0)) / 20, 0.99))
        yield Objection(reason, f"{advice[name]} To accept that rate, set the goal `{needed}`.")


def _unmeasurable_goals(counts: Counts, goal: Goal) -> Iterator[Objection]:
    for name, most in goal.for_parts.items():
        if not counts[name].parts:
            wanted = rate_goal(name, most)
            _, kind = KINDS[name]
            reason = f"The goal {wanted} is not measurable, as there are no {kind} parts."
            yield Objection(reason, f"Add {kind} parts, or remove the goal.", "missed_goal")


def _always_wrong(counts: Counts, goal: Goal, advice: Advice) -> Iterator[Objection]:
    """Yield an objection that holds even where a missed goal is allowed."""
    for name in goal.for_parts:
        if counts[name].wrong == counts[name].parts >= MIN_PARTS:
            verb, kind = KINDS[name]
            reason = f"It {verb} all {counts[name].parts:,} {kind} parts."
            yield Objection(reason, advice[name], "missed_class")


def _unknown_rates(counts: Counts) -> Iterator[Objection]:
    folders = {"faulty": "a folder beside the good ones", "good": "a folder named `good`"}
    for name, (_, kind) in KINDS.items():
        if not counts[name].parts:
            reason = f"With no {kind} parts here, its {_words(name)} are not known."
            yield Objection(reason, f"Add real {kind} parts, in {folders[kind]}, and train again.")


def _unwanted_rates(
    by_split: Mapping[str, Verdicts], options: EvaluationOptions, advice: Advice
) -> Iterator[Objection]:
    """Yield a doubt for each rate that the gate lets pass, though nobody has asked for it."""
    goal = Goal.parse(options.goal)
    if goal.escapes is None and any(one.mistakes()["escapes"].wrong for one in by_split.values()):
        reason = "It passes some faulty parts, and no goal says how many it may."
        yield Objection(reason, advice["escapes"])
    reported = by_split[_reported_split(by_split, "false_rejects")]
    wanted = options.wanted_false_rejects
    if goal.false_rejects is None and (reported.mistakes()["false_rejects"].rate or 0) > wanted:
        reason = f"It rejects more good parts than the {100 * wanted:g}% that it aims at."
        yield Objection(reason, advice["false_rejects"])


def _rough_rates(counts: Counts, goal: Goal) -> Iterator[Objection]:
    """Yield a doubt for each rate that rests on too few parts."""
    for name, (_, kind) in KINDS.items():
        rate = share(*counts[name])
        most = goal.for_parts.get(name)
        advice = f"Add more {kind} parts, and train again."
        if rate.value is None:
            continue
        if most is not None and rate.value <= most < (rate.high or 0):
            needed = f": that takes {math.ceil(Z**2 / most - Z**2):,} or more" if most else ""
            reason = f"So few {kind} parts cannot confirm {rate_goal(name, most)}{needed}."
            yield Objection(reason, advice)
        elif counts[name].parts < _FEW:
            reason = f"With under {_FEW} {kind} parts, its {_words(name)} are only roughly known."
            yield Objection(reason, advice)
