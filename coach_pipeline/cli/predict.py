"""`coach predict`."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click

from coach_pipeline.cli.common import Command, json_option, print_json, say
from coach_pipeline.contract.errors import InputError


@click.command(cls=Command)
@click.argument("model_dir", type=Path)
@click.argument("images", nargs=-1, required=True, type=Path)
@click.option(
    "--prompt", "prompts", multiple=True, help="What to find. Default: the trained classes."
)
@click.option("--min-confidence", type=float, help="From 0 to 1. Default: the model's thresholds.")
@click.option("--max-detections", type=int, default=100, show_default=True, help="For each image.")
@click.option(
    "--device", type=click.Choice(["auto", "cuda", "cpu"]), default="auto", show_default=True
)
@click.option("--format", type=click.Choice(["coco"]), default="coco", expose_value=False)
@click.option("--out", type=Path, metavar="FILE", help="Where to write. Default: stdout.")
@json_option
def predict(
    model_dir: Path,
    images: Sequence[Path],
    prompts: Sequence[str],
    min_confidence: float | None,
    max_detections: int,
    device: str,
    out: Path | None,
    as_json: bool,
) -> None:
    """Find objects in IMAGES, which are files or folders, and write a COCO file."""
    from coach_pipeline.cli.progress import display
    from coach_pipeline.contract.files import atomically
    from coach_pipeline.inference.coco_file import find_images, write_coco_file
    from coach_pipeline.inference.model_folder import read_manifest
    from coach_pipeline.inference.request import ImagePrompt
    from coach_pipeline.models.catalogue import find_recipe

    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"Cannot write {out}. Give --out a file in a folder that exists.")
    requests = [
        ImagePrompt(
            path, prompts or None, min_confidence=min_confidence, max_detections=max_detections
        )
        for path in find_images(images)
    ]
    model = find_recipe(read_manifest(model_dir).recipe).load(model_dir, device=device)
    with ExitStack() as stack:
        partial = stack.enter_context(atomically(out)) if out else None
        file = stack.enter_context(partial.open("w")) if partial else sys.stdout
        written = write_coco_file(file, model, requests, stack.enter_context(display()))
    for error in written.errors:
        say(f"Error: {error}")
    say(f"Found {written.detections} objects in {written.images} images.")
    if as_json and out:
        counts = {"images": written.images, "detections": written.detections}
        print_json({"ok": not written.errors, "out": out, **counts, "errors": written.errors})
    if written.errors:
        raise SystemExit(1)
