"""`coach check`, `coach synthetic` and `coach sudoku`."""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import click

from coach_pipeline.cli.common import json_option, model_option, set_option
from coach_runtime.console import Command, print_json, print_result
from coach_runtime.errors import InputError

_MAX_SHOWN = 20  # Of each kind.
_COUNT = click.IntRange(1, 500_000)


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@model_option
@set_option
@click.option(
    "--draw", type=Path, metavar="DIR", help="Save some of each class's images, with labels."
)
@json_option
def check(
    folder: Path, model: str | None, assignments: Sequence[str], draw: Path | None, as_json: bool
) -> None:
    """Read a dataset, decode every image and list what is wrong."""
    from coach_pipeline.cli.overrides import dataset_and_layers
    from coach_pipeline.cli.progress import display
    from coach_pipeline.datasets.index import cache
    from coach_pipeline.datasets.layouts import find_layout
    from coach_pipeline.home.layout import Home
    from coach_pipeline.home.model_choice import choose_model, recommend
    from coach_pipeline.home.settings import merge_params, merge_settings, read_options
    from coach_pipeline.outputs import check_output_folder
    from coach_pipeline.reporting.pictures import draw_classes
    from coach_pipeline.stages.project import before_training, setting_problems
    from coach_pipeline.tasks.labelled_dataset import labels_of
    from coach_pipeline.tasks.rules.checks import draw_regions

    home = Home()
    name = home.linked_as(folder)
    if model:
        assignments = [*assignments, f"model={model}"]
    folder, layers = dataset_and_layers(folder, assignments)
    if draw:
        check_output_folder(draw, [folder])
    in_use = home.labels(name).in_use() if name else ()
    layout = find_layout(folder, merge_settings(layers), in_use)
    live = home.registry(name).live_manifest() if name else None
    live_recipe = live.recipe if live else None
    recipe = choose_model(layers, lambda: layout, live_recipe).recipe
    settings = merge_settings(layers)
    params = merge_params(layers, recipe.params_type, recipe.name)
    with display() as show:
        task = recipe.task
        options = read_options(settings, params, show)
        options = home.with_history(name, options) if name else options
        result = task.check_dataset(folder, options)
        read_dataset = functools.cache(lambda: task.read_dataset(folder, options))
        if result["ok"]:
            found = setting_problems(task, layers, result["classes"], folder, read_dataset)
            problems = [*map(asdict, found), *result["problems"]]
            problems.sort(key=lambda problem: problem["severity"])
            result = result | {"ok": not found.errors, "problems": problems}
        has_regions = settings.rules.region or settings.rules.regions
        if result["ok"] and (draw or has_regions):
            labels = labels_of(read_dataset())
            drawn = list(draw_classes(labels, draw, options.stretched_size)) if draw else []
            if has_regions:
                drawn.append((draw or cache.folder_for(folder)) / "regions.jpg")
                draw_regions(settings.rules, labels.splits["train"].samples, drawn[-1])
            result = {**result, "drawn": drawn}
    best, reason = recommend(layout, layers, live_recipe)
    result = {**result, "task": recipe.task.name, "recommended_model": None, "advice": []}
    if layout.kind != "unknown":
        result["recommended_model"] = best
        result["advice"] = [f"The recommended model is {best}, because {reason}."]
    if result.get("has_masks") is False:
        result["advice"].append("The labels are boxes alone, so it will give no masks.")
    added = home.labels(name).sets() if name else []
    result["advice"] += before_training(recipe, settings, result, folder, added)
    if as_json:
        print_json(result)
    else:
        _print_result(result)
    if not result["ok"]:
        raise SystemExit(1)


def _describe(result: dict[str, Any]) -> Iterator[str]:
    """Yield what the check understood, in a few lines."""

    def counted(classes: Sequence[str]) -> str:
        counts = result.get("counts", {})
        each = (f"{n} ({sum(counts[n].values()):,})" if n in counts else n for n in classes)
        return ", ".join(each) or "none"

    if result["format"]:
        yield f"Format: {result['format']}"
    if result["classes"] and "good_classes" in result:
        yield f"Good classes: {counted(result['good_classes'])}"
        yield f"Faulty classes: {counted(result['faulty_classes'])}"
    elif result["classes"]:
        yield f"Classes: {counted(result['classes'])}"
    if result["classes"] and "good_parts" in result:
        yield f"Images with no object, which count as good: {result['good_parts']:,}"
    if result["classes"] and "masks" in result:
        yield f"Images with masks: {result['masks']:,}"
    for name, counts in result["splits"].items():
        yield f"{name}: {', '.join(f'{n} {things}' for things, n in counts.items())}"


def _print_result(result: dict[str, Any]) -> None:
    from coach_pipeline.datasets.checks.problems import MAX_PER_CODE, Problem

    for line in _describe(result):
        click.echo(line)
    problems = (Problem(**fields) for fields in result["problems"])
    for (severity, code), group in groupby(problems, lambda p: (p.severity, p.code)):
        kind = list(group)
        click.secho(f"\n{severity}: {code}", fg="red" if severity == "error" else "yellow")
        for problem in kind[:_MAX_SHOWN]:
            click.echo(f"  {problem}")
        if more := len(kind[_MAX_SHOWN:]):
            over = "over " if len(kind) == MAX_PER_CODE else ""
            click.echo(f"  and {over}{more} more: see --json.")
    if result["advice"]:
        click.echo("\n".join(["", *result["advice"]]))
    for path in result.get("drawn", ()):
        click.echo(f"Drew {path}")
    click.echo("\nReady to train." if result["ok"] else "\nFix the errors before training.")


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--unsorted", is_flag=True, help="Photos with no labels, for `coach sort`.")
@json_option
def synthetic(folder: Path, unsorted: bool, as_json: bool) -> None:
    """Generate a synthetic dataset of scratched metal parts, to try coach on."""
    from coach_pipeline.datasets.synthetic import write_synthetic_scratches, write_unsorted_photos

    if os.path.lexists(folder):
        raise InputError(f"{folder} is in the way. Remove it, or give another folder.")
    if unsorted:
        write_unsorted_photos(folder.absolute())
    else:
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
