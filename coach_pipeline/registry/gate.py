"""Whether a model may go live."""

from collections.abc import Iterator
from typing import Self

from pydantic import BaseModel, Field

from coach_pipeline.contract.params import Options
from coach_pipeline.contract.stored import Stored
from coach_pipeline.reporting.summary import Summary, Value

_ALSO_COMPARED = "mask_ap"
_ROUNDING = 1e-9


class GateRules(Options):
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


class Scores(Stored):
    """One ONNX model on one validation split. None means not measurable."""

    overall: dict[str, float | None]  # The first is the one that decides.
    per_class: dict[str, float | None]

    @classmethod
    def of(cls, summary: Summary) -> Self:
        metric = next(iter(summary.values), "score")
        names = [metric, *({_ALSO_COMPARED} & summary.values.keys())]
        rows = [row for row in summary.tables.get("per_class", []) if "class" in row]
        return cls(
            overall={name: _number(summary.values.get(name)) for name in names},
            per_class={str(row["class"]): _number(row.get(metric)) for row in rows},
        )

    @property
    def metric(self) -> str:
        return next(iter(self.overall))

    @property
    def score(self) -> float | None:
        return self.overall[self.metric]


def _number(value: Value) -> float | None:
    return float(value) if isinstance(value, int | float) and value == value else None


class CurrentModel(BaseModel):
    """The current model."""

    version: int
    when_promoted: Scores
    now: Scores | None  # On the candidate's validation split, or None if it cannot be scored.


class Verdict(Stored):
    """`gate.json`: the last time that a run's model came before the gate."""

    candidate: Scores
    base: Scores | None = None
    current: CurrentModel | None = None
    faults: list[str] = Field(default_factory=list)
    version: int | None = None  # What the model now is in the registry, unless it was refused.

    def table(self) -> list[dict[str, Value]]:
        current = self.current and self.current.now
        models = {"candidate": self.candidate, "current": current, "untuned": self.base}
        scored = {name: scores for name, scores in models.items() if scores}
        rows: list[dict[str, Value]] = [
            {"score": name, **{model: s.overall.get(name) for model, s in scored.items()}}
            for name in self.candidate.overall
        ]
        for name in self.candidate.per_class:
            by_model = {model: s.per_class.get(name) for model, s in scored.items()}
            rows.append({"score": f"{self.candidate.metric} of {name}", **by_model})
        return rows


def find_faults(
    candidate: Scores, base: Scores, current: CurrentModel | None, rules: GateRules
) -> Iterator[str]:
    """The reasons to refuse the candidate. What cannot be measured never counts in its favour."""
    metric, score = candidate.metric, candidate.score
    if score is None or base.score is None:
        yield f"Its {metric} is not measurable on this validation split."
        return
    if score <= base.score:
        yield f"Its {metric}, {_pair(score, 'does not beat the untuned model', base.score)}."
    if current is None:
        return
    rival = f"version {current.version}"
    if lost := [c for c in current.when_promoted.per_class if c not in candidate.per_class]:
        yield f"It no longer finds {', '.join(lost)}, as {rival} does."
    if current.now is None or metric not in current.now.overall:
        yield f"It cannot be compared with {rival}."
        return
    for name, ours in candidate.overall.items():
        theirs = current.now.overall.get(name)
        if ours is not None and theirs is not None and ours < theirs - _ROUNDING:
            yield f"Its {name}, {_pair(ours, f'is below {rival}', theirs)}."
    for name, ours in candidate.per_class.items():
        theirs = current.now.per_class.get(name)
        if ours is not None and theirs and theirs - ours > rules.class_margin + _ROUNDING:
            margin = f"is more than {rules.class_margin:g} below {rival}"
            yield f"Its {metric} on {name}, {_pair(ours, margin, theirs)}."
    # Bad validation labels drag both models down, and can favour the one trained on their like.
    if (before := current.when_promoted.score) and score < rules.score_floor * before:
        yield (
            f"Its {metric}, {score:.3f}, is under {rules.score_floor:.0%} of the {before:.3f} that "
            f"{rival} was promoted with. Check the labels."
        )


def _pair(ours: float, relation: str, theirs: float) -> str:
    """With enough decimals to tell the two apart."""
    places = next((n for n in range(3, 10) if round(ours, n) != round(theirs, n)), 3)
    return f"{ours:.{places}f}, {relation}'s {theirs:.{places}f}"
