"""`--range KEY=LOW..HIGH`, `KEY=LOW..HIGH:log` and `KEY=A,B,C`."""

from collections.abc import Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from coach_pipeline.contract.errors import SettingsError
from coach_pipeline.contract.params import Params

Ranges = dict[str, BaseDistribution]
_FORMS = "Give KEY=LOW..HIGH, KEY=LOW..HIGH:log or KEY=A,B,C."
_REACH = 5  # A default range is from a fifth of the present value to five times it.


def parse_ranges(texts: Sequence[str], kind: type[Params]) -> Ranges:
    """Each value is checked as the parameter itself would be."""
    ranges: Ranges = {}
    for text in texts:
        key, _, values = text.partition("=")
        name = key.strip().removeprefix("params.")
        try:
            if name in ranges:
                raise SettingsError(f"{name} has a range already.")
            ranges[name] = _parse(name, values, kind)
        except SettingsError as error:
            raise SettingsError(f"--range {text!r:.80}: {error}") from None
    return ranges


def default_ranges(params: Params) -> Ranges:
    """Of what changes no frozen feature, so every trial finds the cache warm."""
    present = {"learning_rate": params.learning_rate, "weight_decay": params.weight_decay}
    return {
        name: FloatDistribution(value / _REACH, value * _REACH, log=True)
        for name, value in present.items()
        if value
    }


def holds(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, FloatDistribution | IntDistribution):
        return value is not None and bool(distribution.low <= value <= distribution.high)
    return isinstance(distribution, CategoricalDistribution) and value in distribution.choices


def _parse(name: str, text: str, kind: type[Params]) -> BaseDistribution:
    if "," in text:
        return CategoricalDistribution(
            list(dict.fromkeys(_value(name, part, kind) for part in text.split(",")))
        )
    span, colon, scale = text.partition(":")
    if span.count("..") != 1 or "..." in span or (colon and scale.strip() != "log"):
        raise SettingsError(_FORMS)
    low, high = (_value(name, part, kind) for part in span.split(".."))
    if not {type(low), type(high)} <= {int, float}:
        raise SettingsError(f"{name} is not a number. List its choices, as KEY=A,B,C.")
    if low >= high:
        raise SettingsError("Give the lower end first, and two that differ.")
    if colon and low <= 0:
        raise SettingsError("A log range must start above 0.")
    if isinstance(low, float):
        return FloatDistribution(low, high, log=bool(colon))
    limits = kind.model_fields[name].metadata
    step = next((limit.multiple_of for limit in limits if hasattr(limit, "multiple_of")), 1)
    if colon and step != 1:
        raise SettingsError(f"{name} goes in steps of {step}, so leave out :log.")
    return IntDistribution(low, high, log=bool(colon), step=step)


def _value(name: str, text: str, kind: type[Params]) -> Any:
    given = None if text.strip().lower() in ("null", "none") else text.strip()
    value = kind.model_validate({name: given}).model_dump(mode="json")[name]
    if isinstance(value, list | dict):
        raise SettingsError(f"{name} holds several values, so it cannot be swept. Use --set.")
    return value
