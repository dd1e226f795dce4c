"""The Launchpad's form, made from the same models that check coach.yaml."""

import types
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import dagster as dg
import yaml
from pydantic.fields import FieldInfo

from coach_pipeline.home.settings import Settings
from coach_pipeline.recipes.catalogue import all_recipes
from coach_runtime.errors import SettingsError

UNSET = "as in coach.yaml"


def settings_form() -> dict[str, dg.Field]:
    """Return the form. A field that is left out, or left as in the example, is as in coach.yaml."""
    form = _fields({"": Settings.model_fields})
    del form["version"]
    recipes = {model: one.params_type.model_fields for model, one in all_recipes().items()}
    params = _fields(recipes)
    form["model"] = _example(form["model"])
    params["num_epochs"] = _example(params["num_epochs"])
    # Permissive, so that a wrong name gets the recipe's own message, with a suggestion.
    shape = dg.Permissive(params)  # type: ignore[no-untyped-call]
    form["params"] = dg.Field(shape, description=form["params"].description)
    return form


def filled_in(form: Mapping[str, Any]) -> dict[str, Any]:
    """Return the form's values, less what is left of the example."""
    params = {name: value for name, value in form.get("params", {}).items() if value != UNSET}
    return {name: value for name, value in form.items() if value != UNSET} | {"params": params}


def refuse_step_config(
    run_config: Mapping[str, Any], steps: Sequence[dg.AssetKey], resource: str
) -> None:
    """Raise if a step is given config, which Dagster allows where a step declares none."""
    ops = run_config.get("ops", {})
    configs = (ops.get(step.to_python_identifier(), {}).get("config") for step in steps)
    given = next(filter(None, configs), None)
    if not given:
        return
    values = dict(given) if isinstance(given, Mapping) else {}
    params = {k: v for k, v in values.items() if k not in Settings.model_fields}
    own = {k: v for k, v in values.items() if k not in params}
    if params:
        own["params"] = own.get("params", {}) | params
    right = yaml.safe_dump({"resources": {resource: {"config": own}}})
    raise SettingsError(f"coach's steps take no config under `ops`. Write this instead:\n\n{right}")


def _example(field: dg.Field) -> dg.Field:
    """Give the field a default, since the editor opens with only the fields that have one."""
    return dg.Field(dg.Any, default_value=UNSET, description=field.description)


def _fields(models: Mapping[str, Mapping[str, FieldInfo]]) -> dict[str, dg.Field]:
    """Return one form for all the models. A field that only some of them have names those."""
    form = {}
    for name in dict.fromkeys(name for fields in models.values() for name in fields):
        takers = {model: fields[name] for model, fields in models.items() if name in fields}
        first, *rest = takers.values()
        is_one_type = all(other.annotation == first.annotation for other in rest)
        kind = _config_type(first.annotation) if is_one_type else dg.Any
        description = first.description
        if len(takers) < len(models):
            description = f"{description or ''} Only for {', '.join(takers)}.".lstrip()
        form[name] = dg.Field(kind, is_required=False, description=description)
    return form


def _config_type(annotation: Any) -> Any:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _config_type(arguments[0])
    if origin in (Union, types.UnionType) and arguments[1:] == (type(None),):
        return dg.Noneable(_config_type(arguments[0]))
    if origin is list:
        return [_config_type(arguments[0])]
    if origin is Literal or (isinstance(annotation, type) and issubclass(annotation, Enum)):
        choices = [str(choice) for choice in arguments or [member.value for member in annotation]]
        return dg.Enum("_or_".join(choices), [dg.EnumValue(choice) for choice in choices])
    return annotation if annotation in (int, float, bool, str) else dg.Any
