"""What a coach.yaml inside a dataset may set: it can tighten the gate, but never loosen it."""

from dataclasses import replace
from typing import Any

from coach_pipeline.home.settings import FILE_NAME, Layer, Settings, merge_settings
from coach_pipeline.tasks.options import Goal

_HOME_ONLY = ("runner", "image", "memory", "gpus", "cache_gb")


def confine(layer: Layer, home: Settings) -> Layer:
    """Return the dataset's layer without what only the home may decide."""
    wanted = merge_settings([layer])
    allowed = _strictest(wanted, home) | {name: getattr(home, name) for name in _HOME_ONLY}
    if "goal" in layer.values:
        allowed["goal"] = _strictest_goal(Goal.parse(wanted.goal), home).text
        wanted = wanted.model_copy(update={"goal": Goal.parse(wanted.goal).text})
    changed = {
        name: value
        for name, value in allowed.items()
        if name in layer.values and value != getattr(wanted, name)
    }
    ignored = [_explain(layer.origin, name, value) for name, value in changed.items()]
    return Layer(layer.origin, {**layer.values, **changed}, ignored)


def _explain(origin: str, name: str, value: object) -> str:
    cause = "choose where it trains" if name in _HOME_ONLY else "loosen the gate"
    return (
        f"{origin}: a dataset may not {cause}, so {name} is {value or 'off'}. Set it in the home's "
        f"{FILE_NAME}, or with --set."
    )


def _strictest(wanted: Settings, home: Settings) -> dict[str, Any]:
    aimed = Settings(false_reject_rate=wanted.false_reject_rate).rate_limits["false_rejects"]
    most = Settings(false_reject_rate=home.false_reject_rate).rate_limits["false_rejects"]
    return {
        "promote": wanted.promote and home.promote,
        "min_score": max(wanted.min_score, home.min_score),
        "score_floor": max(wanted.score_floor, home.score_floor),
        "class_margin": min(wanted.class_margin, home.class_margin),
        "allow": [kind for kind in wanted.allow if kind in home.allow],
        "false_reject_rate": (wanted if aimed <= most else home).false_reject_rate,
        "goals": {
            name: text
            for name, text in wanted.goals.items()
            if _asks_as_much(Goal.parse(text), home.goal_of(name))
        },
    }


def _strictest_goal(wanted: Goal, home: Settings) -> Goal:
    """Return the dataset's goal, with the home's wherever that asks for more."""
    own = Goal.parse(home.goal)
    tighter: dict[str, Any] = {
        name: limit for name, limit in wanted.for_parts.items() if limit <= home.rate_limits[name]
    }
    if wanted.measure and _asks_as_much(wanted, own):
        tighter |= {"measure": wanted.measure, "least": wanted.least}
    return replace(own, **tighter)


def _asks_as_much(wanted: Goal, own: Goal) -> bool:
    """Tell whether a goal for recall or precision still holds under the wanted one."""
    if not own.least:
        return True
    return wanted.measure == own.measure and (wanted.least or 0) >= own.least
