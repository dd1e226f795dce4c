"""`coach prelabel`."""

from collections.abc import Sequence
from pathlib import Path

import click

from coach_pipeline.cli.common import json_option, model_option
from coach_runtime.console import Command, print_result, say
from coach_runtime.errors import InputError


@click.command(cls=Command)
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--prompt", "prompts", multiple=True, help="Find this with the untuned model.")
@click.option("--model-dir", type=Path, help="The model, in place of DIR's current one.")
@model_option
@click.option("--min-confidence", type=click.FloatRange(0, 1), help="Default: the model's own.")
@click.option("--out", type=Path, metavar="FILE", help="Default: in the home's prelabels/.")
@json_option
def prelabel(
    folder: Path,
    prompts: Sequence[str],
    model_dir: Path | None,
    model: str | None,
    min_confidence: float | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Label the images in DIR/unlabeled, as a COCO file to correct in CVAT or Label Studio.

    With --prompt or --model-dir, DIR may also be a plain folder of images.
    """
    from coach_pipeline.cli.progress import display
    from coach_pipeline.home.layout import Home
    from coach_pipeline.stages import prelabelling
    from coach_pipeline.stages.project import Project

    home = Home()
    say(home.create())
    if not folder.exists() and str(folder) in home.dataset_names():
        folder = home.source(str(folder))
    overrides = {"model": model} if model else {}
    if folder.is_file():
        project = Project(home, home.link(folder), overrides)
    else:
        project = Project(home, home.name_for(folder), overrides, folder)
    images = prelabelling.unlabelled_folder(project.folder)
    if not (images or prompts or model_dir):
        raise InputError(f"{folder} has no images in an unlabeled/ folder. Put new ones there.")
    with home.using(project.name), display() as project.emit:
        done = prelabelling.prelabel(
            project,
            images or project.folder,
            prompts=prompts,
            model_dir=model_dir,
            min_confidence=min_confidence,
            out=out,
        )
    for error in done.errors:
        say(f"Error: {error}")
    say(f"Model-labelled {done.objects} objects in {done.images} images, least confident first.")
    counts = {"images": done.images, "objects": done.objects, "errors": done.errors}
    print_result({"ok": not done.errors, "out": done.path, **counts}, done.path, as_json)
    if done.errors:
        raise SystemExit(1)
