"""The Launchpad's form, made from the same models that check coach.yaml."""

import types
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import dagster as dg
import yaml
from pydantic.fields import FieldInfo

from coach_pipeline.home.settings import Settings
from coach_pipeline.recipes.catalogue import all_recipes
from coach_runtime.errors import SettingsError

_UNSET = "as in coach.yaml"


def settings_form() -> dict[str, dg.Field]:
    """A field that is left out falls through to coach.yaml. So do the two of the example."""
    form = _fields([Settings.model_fields])
    del form["version"]
    params = _fields(recipe.params_type.model_fields for recipe in all_recipes().values())
    params = {name: _naming_its_recipes(name, field) for name, field in params.items()}
    form["model"] = _example(form["model"])
    params["num_epochs"] = _example(params["num_epochs"])
    # Permissive, so that a wrong name gets the recipe's own message, with a suggestion.
    shape = dg.Permissive(params)  # type: ignore[no-untyped-call]
    form["params"] = dg.Field(shape, description=form["params"].description)
    return form


def _naming_its_recipes(name: str, field: dg.Field) -> dg.Field:
    """Add to a parameter's description which recipes have it, as one form serves them all."""
    recipes = all_recipes()
    takers = [model for model, one in recipes.items() if name in one.params_type.model_fields]
    if len(takers) == len(recipes):
        return field
    description = f"{field.description or ''} Only for {', '.join(takers)}.".lstrip()
    return dg.Field(field.config_type, is_required=False, description=description)


def _example(field: dg.Field) -> dg.Field:
    """The editor opens with the fields whose default is not null."""
    return dg.Field(dg.Any, default_value=_UNSET, description=field.description)


def filled_in(form: Mapping[str, Any]) -> dict[str, Any]:
    """Without what is left of the example."""
    params = {name: value for name, value in form.get("params", {}).items() if value != _UNSET}
    return {name: value for name, value in form.items() if value != _UNSET} | {"params": params}


def refuse_step_config(given: Any, resource: str) -> None:
    """Dagster takes any config for a step that declares none."""
    if not given:
        return
    values = dict(given) if isinstance(given, Mapping) else {}
    params = {k: v for k, v in values.items() if k not in Settings.model_fields}
    own = {k: v for k, v in values.items() if k not in params}
    own |= {"params": own.get("params", {}) | params} if params else {}
    right = yaml.safe_dump({"resources": {resource: {"config": own}}})
    raise SettingsError(f"coach's steps take no config under `ops`. Write this instead:\n\n{right}")


def _fields(models: Iterable[Mapping[str, FieldInfo]]) -> dict[str, dg.Field]:
    declared: dict[str, list[FieldInfo]] = {}
    for fields in models:
        for name, field in fields.items():
            declared.setdefault(name, []).append(field)
    return {
        name: dg.Field(
            _config_type(first.annotation)
            if all(f.annotation == first.annotation for f in rest)
            else dg.Any,
            is_required=False,
            description=first.description,
        )
        for name, (first, *rest) in declared.items()
    }


def _config_type(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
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
