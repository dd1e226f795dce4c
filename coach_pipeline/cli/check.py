"""`coach check`."""

from pathlib import Path

import click

from coach_pipeline.cli.common import Command, json_option, print_json


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@json_option
def check(folder: Path, as_json: bool) -> None:
    """Read a dataset, decode every image and list what is wrong."""
    from coach_pipeline.datasets import roboflow
    from coach_pipeline.datasets.problems import Problem

    result = roboflow.check(folder)
    if as_json:
        print_json(result)
    else:
        if result["classes"]:
            click.echo(f"Classes: {', '.join(result['classes'])}")
        for name, split in result["splits"].items():
            click.echo(f"{name}: {split['images']} images, {split['objects']} objects")
        for problem in result["problems"]:
            click.echo(f"{problem['severity']}: {Problem(**problem)}")
        click.echo("Ready to train." if result["ok"] else "Mend the errors before training.")
    if not result["ok"]:
        raise SystemExit(1)
