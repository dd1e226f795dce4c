"""Writes the tables in configuration.md from the models that check the values: `make docs`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import BaseModel

from coach_pipeline.home.settings import HomeSettings, Settings
from coach_pipeline.recipes.catalogue import BUILT_IN

PAGE = Path(__file__).with_name("configuration.md")
MARKER = "<!-- `make docs` writes the rest of this page. -->\n"


def _table(columns: Sequence[str], models: Sequence[type[BaseModel]]) -> Iterator[str]:
    defaults = [model().model_dump(mode="json") for model in models]
    fields = {name: field for model in models for name, field in model.model_fields.items()}
    yield f"| Key | {' | '.join(columns)} | Meaning |"
    yield "|---" * (len(columns) + 2) + "|"
    for name, field in fields.items():
        cells = [json.dumps(d[name]).strip('"') if name in d else "" for d in defaults]
        yield f"| `{name}` | {' | '.join(cells)} | {field.description} |"


def render() -> str:
    lines = [
        "\n## Settings\n",
        *_table(["Default"], [Settings]),
        "\n## The home's own settings\n",
        "These go only in the home's `coach.yaml`.\n",
        *_table(["Default"], [HomeSettings]),
        "\n## Parameters\n",
        "Each recipe's defaults. A recipe does not have the keys whose cells are empty.\n",
        *_table(list(BUILT_IN), [recipe.params_type for recipe in BUILT_IN.values()]),
    ]
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
