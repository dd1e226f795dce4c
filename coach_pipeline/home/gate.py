"""Whether a model may go live."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import BaseModel, Field

from coach_pipeline.datasets.classes import is_placeholder
from coach_pipeline.reporting.conclusion import Conclusion
from coach_pipeline.reporting.summary import Value, show, title_of
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.options import KINDS, EvaluationOptions
from coach_pipeline.tasks.scores import Estimate, Objection, Scores, Waivable
from coach_runtime.stored import Stored

_ROUNDING = 1e-9
# A rate is clearly worse from more than this share of the parts, and at least so many of them.
_MARGINS = {"escapes": (0.02, 1), "false_rejects": (0.05, 3)}
_TRAIN_MORE = "Check the labels with `coach check`, add images, or train for longer."
_OF_SKILL = (None, "missed_class")  # The objections that are only to how well it has learnt.
_FORCE = "If that is intended, run `coach models promote --force`."
_STOP_ALLOWING = "Take that out of `allow` and train again, to see what would put it right."
_SIGN_OFF = "Try it on new parts with `coach accept`, then put it on the line with `coach serve`."


class GateRules(EvaluationOptions):
    min_score: float = Field(
        default=0.05, ge=0, le=1, description="Refuse a model whose AP, or other score, is lower."
    )
    class_margin: float = Field(
        default=0.05,
        ge=0,
        le=1,
        description="The most AP that a promoted model may lose on a class.",
    )
    score_floor: float = Field(
        default=0.5,
        ge=0,
        le=1,
        description="Refuse a score under this share of what the current model was promoted with.",
    )
    golden: str | None = Field(
        default=None,
        description="A folder of known good and faulty images, which a model must all get right.",
    )
    allow: list[Waivable] = Field(
        default_factory=list,
        description="What the gate lets pass: `missed_goal`, `missed_class` or `lost_masks`.",
    )


class CurrentModel(BaseModel):
    version: int
    when_promoted: Scores | None  # None if its record is damaged.
    now: Scores | None  # On the candidate's validation split, or None if it cannot be scored.
    is_damaged: bool = False
    has_the_same_data: bool = False
    other_settings: list[str] = Field(default_factory=list)  # How the candidate's differ, in words.
    is_pinned: bool = False  # A person set its thresholds.
    has_the_same_weights: bool = False
    has_other_goals: bool = False  # Or other rules, which a person has changed since.
    lead: Estimate | None = None  # The candidate's score, less this one's.


class Decision(Stored):
    """`gate.json`: the last time that a run's model came before the gate."""

    candidate: Scores
    base: Scores | None = None
    current: CurrentModel | None = None
    faults: list[str] = Field(default_factory=list)  # The reasons to refuse it.
    advice: list[str] = Field(default_factory=list)
    waived: list[str] = Field(default_factory=list)
    version: int | None = None  # What the model now is in the registry, unless it was refused.

    def table(self) -> list[dict[str, Value]]:
        current = self.current and self.current.now
        models = {"candidate": self.candidate, "current": current, "untuned": self.base}
        scored = {name: scores for name, scores in models.items() if scores}
        rows: list[dict[str, Value]] = [
            {"score": name, **{model: _rate(s, name) for model, s in scored.items()}}
            for name in self.candidate.mistakes
        ]
        rows += [
            {"score": name, **{model: s.overall.get(name) for model, s in scored.items()}}
            for name in self.candidate.overall
        ]
        for name in self.candidate.per_class:
            by_model = {model: s.per_class.get(name) for model, s in scored.items()}
            rows.append({"score": f"{self.candidate.metric} of {name}", **by_model})
        return rows


def decide(
    assessment: Assessment,
    rules: GateRules,
    base: Scores | None = None,
    current: CurrentModel | None = None,
    rolled_back_as: int | None = None,
) -> Decision:
    """Decide whether the candidate may go live. What cannot be measured is not in its favour."""
    candidate = assessment.scores
    objections = [*assessment.objections, *_too_weak(candidate, base, rules)]
    if current:
        objections += _worse_than(current, candidate, rules)
        objections = [_blame_settings(one, current) for one in objections]
    if rolled_back_as:
        reason = f"It is the model of version {rolled_back_as}, which was rolled back."
        objections.append(Objection(reason, _FORCE))
    standing = [one for one in objections if one.kind not in rules.allow]
    return Decision(
        candidate=candidate,
        base=base,
        current=current,
        faults=[one.reason for one in standing],
        advice=list(dict.fromkeys(map(_advice, standing))),
        waived=[one.reason for one in objections if one not in standing],
    )


def conclusion_of(assessment: Assessment, decision: Decision) -> Conclusion:
    """Return what the report opens with. It says "Not yet" if, and only if, the gate refuses."""
    waived = [Objection(reason, _STOP_ALLOWING) for reason in decision.waived]
    doubts = [*waived, *assessment.doubts]
    reasons = [one.reason for one in doubts]
    if decision.faults:
        next_step, *other_advice = decision.advice
        notes = [*other_advice, *reasons, *assessment.findings]
        return Conclusion("bad", decision.faults, next_step, notes)
    if doubts:
        return Conclusion("unsure", reasons, doubts[0].advice, assessment.findings)
    next_step = _SIGN_OFF if assessment.verdicts else ""
    return Conclusion("good", [], next_step, assessment.findings)


def _too_weak(candidate: Scores, base: Scores | None, rules: GateRules) -> Iterator[Objection]:
    metric = title_of(candidate.metric)
    score = candidate.score
    if score is None or (base and base.score is None):
        reason = f"Its {metric} is not measurable on this validation split."
        yield Objection(reason, "Add labelled images to the validation split.")
        return
    if 0 <= score < rules.min_score:  # Below 0, the score is no share, and has no known floor.
        reason = f"Its {metric}, {candidate.estimate or Estimate(score)}, is under min_score"
        yield Objection(f"{reason}, {rules.min_score:g}.", _TRAIN_MORE)
    if base and base.score is not None and score <= base.score:
        relation = _compare_in_words(score, "does not beat the untuned model", base.score)
        yield Objection(f"Its {metric}, {relation}.", _TRAIN_MORE)


def _worse_than(current: CurrentModel, candidate: Scores, rules: GateRules) -> Iterator[Objection]:
    metric = candidate.metric
    version = f"version {current.version}"
    then = current.when_promoted
    advice = (
        "The data is the same, so see what else differs with `coach runs compare`."
        if current.has_the_same_data
        else "The data has changed, so check the new images and labels."
    )
    if current.is_pinned:
        yield Objection(f"It would undo the threshold that {version} pins by hand.", _FORCE)
    known = then.per_class if then else {}
    lost = [name for name in known if name not in candidate.per_class and not is_placeholder(name)]
    if lost:
        yield Objection(f"It no longer finds {', '.join(lost)}, as {version} does.", _FORCE)
    # Bad validation labels drag both models down, and can favour the one trained on their like.
    before = (then and then.overall.get(metric)) or 0
    score = candidate.score
    if before > 0 and score is not None and score < rules.score_floor * before:
        floor = f"{rules.score_floor:.0%} of the {before:.3f} that {version} was promoted with"
        yield Objection(f"Its {title_of(metric)}, {score:.3f}, is under {floor}.", advice)
    if current.now is None or metric not in current.now.overall:
        if not current.is_damaged:
            yield Objection(f"It cannot be compared with {version}.", _FORCE)
        return
    yield from _worse_verdicts(current, current.now, candidate, advice)
    if current.now.has_masks and not candidate.has_masks:
        reason = f"It gives no masks, as {version} does."
        yield Objection(reason, "Train a model that has masks.", "lost_masks")
    for name, ours in candidate.overall.items():
        theirs = current.now.overall.get(name)
        if ours is not None and theirs is not None and ours < theirs - _ROUNDING:
            relation = _compare_in_words(ours, f"is below {version}", theirs)
            reason = f"Its {title_of(name)}, {relation}."
            if name == metric and current.lead and (current.lead.high or 0) > 0:
                doubt = f"The difference, {current.lead}, may be chance."
                yield Objection(f"{reason} {doubt}", "Label more validation images to tell.")
            else:
                yield Objection(reason, advice)
    for name, ours in candidate.per_class.items():
        theirs = current.now.per_class.get(name)
        if ours is not None and theirs and theirs - ours > rules.class_margin + _ROUNDING:
            margin = f"is more than {rules.class_margin:g} below {version}"
            relation = _compare_in_words(ours, margin, theirs)
            yield Objection(f"Its {title_of(metric)} on {name}, {relation}.", advice)


def _worse_verdicts(
    current: CurrentModel, live: Scores, candidate: Scores, advice: str
) -> Iterator[Objection]:
    """Compare the two models' verdicts on the same parts, each at its own operating point."""
    if not (candidate.mistakes and live.mistakes):
        return
    more = {name: one.wrong - live.mistakes[name].wrong for name, one in candidate.mistakes.items()}
    # A person who changes a goal or a rule asks for one rate at the cost of the other.
    if current.has_other_goals and (current.has_the_same_weights or min(more.values()) < 0):
        return
    for name, (share, least) in _MARGINS.items():
        ours = candidate.mistakes[name]
        theirs = live.mistakes[name]
        verb, kind = KINDS[name]
        if more[name] >= least and more[name] > share * ours.parts:
            yield Objection(
                f"It {verb} {ours.wrong:,} of {ours.parts:,} {kind} parts in all, where version "
                f"{current.version} {verb} {theirs.wrong:,}.",
                advice,
            )


def _blame_settings(objection: Objection, current: CurrentModel) -> Objection:
    """Advise undoing the settings that differ, where a model has learnt less from the same data."""
    is_of_skill = objection.advice != _FORCE and objection.kind in _OF_SKILL
    if not (is_of_skill and current.has_the_same_data and current.other_settings):
        return objection
    changes = "; ".join(current.other_settings)
    cause = f"The data is that of version {current.version}, but {changes}."
    return replace(objection, advice=f"{cause} Undo that, or try other values.")


def _advice(objection: Objection) -> str:
    waiver = f" `allow: [{objection.kind}]` lets it pass." if objection.kind else ""
    return objection.advice + waiver


def _rate(scores: Scores, name: str) -> str:
    return show(scores.mistakes[name].rate if name in scores.mistakes else None, name)


def _compare_in_words(ours: float, relation: str, theirs: float) -> str:
    """Write the two scores with enough decimals to tell them apart."""
    places = next((n for n in range(3, 10) if round(ours, n) != round(theirs, n)), 3)
    return f"{ours:.{places}f}, {relation}'s {theirs:.{places}f}"
