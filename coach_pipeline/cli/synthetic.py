"""`coach synthetic` and `coach sudoku`."""

import os
from pathlib import Path

import click

from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_result
from coach_runtime.errors import InputError

_COUNT = click.IntRange(1, 500_000)


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@json_option
def synthetic(folder: Path, as_json: bool) -> None:
    """Generate a synthetic dataset of scratched metal parts, to try coach on."""
    from coach_pipeline.datasets.synthetic import write_synthetic_scratches

    if os.path.lexists(folder):
        raise InputError(f"{folder} is in the way. Remove it, or give another folder.")
    write_synthetic_scratches(folder.absolute(), good=8, new=30)
    print_result({"folder": folder}, folder, as_json)


@click.command(cls=Command, context_settings={"show_default": True})
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--size", type=click.Choice([4, 6, 9]), default=4, help="The grid's side.")
@click.option("--train", type=_COUNT, default=8000, help="Puzzles to train on.")
@click.option("--held-out", type=_COUNT, default=1000, help="Puzzles in valid, and in test.")
@click.option("--seed", type=int, default=0)
@json_option
def sudoku(folder: Path, size: int, train: int, held_out: int, seed: int, as_json: bool) -> None:
    """Generate a synthetic dataset of Sudoku puzzles, for the trm model."""
    from coach_pipeline.datasets.sudoku import write_sudoku

    write_sudoku(folder, size=size, train=train, held_out=held_out, seed=seed)
    print_result({"folder": folder}, folder, as_json)
