"""`--set KEY=VALUE`."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from coach_pipeline.datasets.index.archives import is_archive, unpack
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import Layer, Settings, merge_params
from coach_pipeline.stages.project import Project
from coach_runtime.console import say
from coach_runtime.yaml_text import parse_yaml

_LISTS = ("ignore", "good_classes", "faulty_classes", "exclude", "unrelated_prompts", "allow")


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """Return the settings, as text. A key that is not a setting is a parameter."""
    settings: dict[str, Any] = {"params": {}}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        key = key.strip()
        if not equals or not key:
            raise click.BadParameter(f"{assignment!r} is not KEY=VALUE.", param_hint="--set")
        value = None if text.lower() in ("null", "none") else _read_value(key, text)
        name, dot, entry = key.removeprefix("params.").partition(".")
        if key in Settings.model_fields and key not in ("params", "version"):
            is_list = key in _LISTS and isinstance(value, str)
            settings[key] = [*filter(None, text.split(","))] if is_list else value
        elif dot:
            group = settings if name in Settings.model_fields else settings["params"]
            entries = group.get(name)
            group[name] = {
                **(entries if isinstance(entries, dict) else {}),
                entry: _read_value(key, text),
            }
        else:
            settings["params"][name] = value
    return settings


def _read_value(key: str, text: str) -> Any:
    """Read a list or a mapping as coach.yaml writes it. Anything else stays text."""
    if text.strip()[:1] + text.strip()[-1:] not in ("[]", "{}"):
        return text
    try:
        return parse_yaml(text)
    except ValueError as error:
        raise click.BadParameter(f"{key}, {error}", param_hint="--set") from None


def dataset_and_layers(given: Path, assignments: Sequence[str]) -> tuple[Path, list[Layer]]:
    """Return a dataset to read, and its settings. A zip file is unpacked until the command ends."""
    if is_archive(given):
        scratch = click.get_current_context().with_resource(TemporaryDirectory())
        given = unpack(given, Path(scratch))
    layers = Home().layers(given)
    for warning in layers[-1].ignored:
        say(f"Warning: {warning}")
    return given, [*layers, Layer("--set", parse_assignments(assignments))]


def check_overrides(home: Home, name: str, given: dict[str, Any]) -> dict[str, Any]:
    """Return the values with their proper types, as Dagster's run config needs them."""
    layer = Layer("--set", given)
    settings = layer.check(Settings, given).model_dump(mode="json", exclude_unset=True)
    recipe = Project(home, name, settings).recipe
    typed = Layer(layer.origin, {"params": given["params"]})
    params = merge_params([typed], recipe.params_type, recipe.name)
    return settings | {"params": params.model_dump(mode="json", exclude_unset=True)}
