"""Writes the tables in configuration.md from the models that check the values: `make docs`."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel

from coach_pipeline.home.settings import HomeSettings, Settings
from coach_pipeline.recipes.catalogue import BUILT_IN

PAGE = Path(__file__).with_name("configuration.md")
MARKER = "<!-- `make docs` writes the rest of this page. -->\n"


def _table(models: Mapping[str, type[BaseModel]]) -> Iterator[str]:
    defaults = {name: model().model_dump(mode="json") for name, model in models.items()}
    fields = {key: field for model in models.values() for key, field in model.model_fields.items()}
    yield "| Key | Default | Meaning |"
    yield "|---|---|---|"
    for key, field in fields.items():
        by_model = {name: _as_text(own[key]) for name, own in defaults.items() if key in own}
        yield f"| `{key}` | {_describe(by_model, len(models))} | {field.description} |"


def _as_text(value: object) -> str:
    if isinstance(value, dict):  # A group of settings, which its own page describes.
        return "{}"
    return json.dumps(value).strip('"')


def _describe(by_model: Mapping[str, str], count: int) -> str:
    """Give one default if all `count` models share it, and otherwise each with its models."""
    values = dict.fromkeys(by_model.values())
    if len(values) == 1 and len(by_model) == count:
        return next(iter(values))
    groups = {v: "/".join(name for name, own in by_model.items() if own == v) for v in values}
    return "; ".join(f"{names}: {value}" for value, names in groups.items())


def render() -> str:
    lines = [
        "\n## Settings\n",
        *_table({"": Settings}),
        "\n## The home's own settings\n",
        "These go only in the home's `coach.yaml`.\n",
        *_table({"": HomeSettings}),
        "\n## Parameters\n",
        "A default that names recipes holds for those, and the others lack the key.\n",
        *_table({name: recipe.params_type for name, recipe in BUILT_IN.items()}),
    ]
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
