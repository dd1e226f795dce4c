"""`coach check`."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from coach_pipeline.cli.common import Command, json_option, model_option, print_json


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@model_option
@json_option
def check(folder: Path, model: str | None, as_json: bool) -> None:
    """Read a dataset, decode every image and list what is wrong."""
    from coach_pipeline.datasets.archives import is_archive, unpack
    from coach_pipeline.datasets.problems import Problem
    from coach_pipeline.home.layout import Home
    from coach_pipeline.models.extras import ChecksDatasets

    if is_archive(folder):
        scratch = click.get_current_context().with_resource(TemporaryDirectory())
        folder = unpack(folder, Path(scratch))
    recipe = Home().recipe(model, folder)
    result: dict[str, Any]
    if isinstance(recipe, ChecksDatasets):
        result = recipe.check_dataset(folder)
    else:
        recipe.read_dataset(folder)  # Raises with all that is wrong.
        result = {"ok": True, "format": recipe.name, "classes": [], "splits": {}, "problems": []}
    if as_json:
        print_json(result)
    else:
        if result["classes"]:
            click.echo(f"Classes: {', '.join(result['classes'])}")
        for name, counts in result["splits"].items():
            click.echo(f"{name}: {', '.join(f'{n} {things}' for things, n in counts.items())}")
        for problem in result["problems"]:
            click.echo(f"{problem['severity']}: {Problem(**problem)}")
        click.echo("Ready to train." if result["ok"] else "Mend the errors before training.")
    if not result["ok"]:
        raise SystemExit(1)
