"""`coach predict`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

import click

from coach_pipeline.cli.common import Command, json_option, print_json, say
from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.files import atomically


@click.command(cls=Command)
@click.argument("model_dir", type=Path)
@click.argument("paths", metavar="IMAGES...", nargs=-1, required=True, type=Path)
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
    paths: Sequence[Path],
    prompts: Sequence[str],
    min_confidence: float | None,
    max_detections: int,
    device: str,
    out: Path | None,
    as_json: bool,
) -> None:
    """Find objects in IMAGES, which are files or folders, and write a COCO file.

    A trm model takes JSON Lines files instead, and writes JSON Lines.
    """
    from coach_pipeline.cli.progress import display
    from coach_pipeline.inference.coco_file import find_images, write_coco_file
    from coach_pipeline.inference.model_folder import read_manifest
    from coach_pipeline.inference.request import ImagePrompt
    from coach_pipeline.models.catalogue import find_recipe
    from coach_pipeline.models.extras import PredictsFiles

    if out and (out.is_dir() or not out.parent.is_dir()):
        raise InputError(f"Cannot write {out}. Give --out a file in a folder that exists.")
    if out and out.resolve() in (path.resolve() for path in paths):
        raise InputError(f"{out} is one of the inputs. Give --out another file.")
    model_dir = model_dir.resolve()  # Once, since `current` may move on at any time.
    recipe = find_recipe(read_manifest(model_dir).recipe)
    errors: list[str] = []
    if isinstance(recipe, PredictsFiles):
        if prompts or min_confidence is not None:
            raise InputError(
                f"{recipe.name} takes no --prompt or --min-confidence. Leave them out."
            )
        with _turn(device), _output(out) as file:
            counts = {"answers": recipe.predict_files(model_dir, paths, file, device)}
        news = f"Wrote {counts['answers']} answers."
    else:
        requests = [
            ImagePrompt(
                path, prompts or None, min_confidence=min_confidence, max_detections=max_detections
            )
            for path in find_images(paths)
        ]
        model = recipe.load(model_dir, device=device)
        with _turn(device), _output(out) as file, display() as show:
            written = write_coco_file(file, model, requests, show)
        counts = {"images": written.images, "detections": written.detections}
        errors = written.errors
        news = f"Found {written.detections} objects in {written.images} images."
    for error in errors:
        say(f"Error: {error}")
    say(news)
    if as_json and out:
        print_json({"ok": not errors, "out": out, **counts, "errors": errors})
    if errors:
        raise SystemExit(1)


@contextmanager
def _turn(device: str) -> Iterator[None]:
    """A GPU's memory holds one job. A CPU can be shared, so there nobody waits."""
    from coach_pipeline.cli.progress import watch
    from coach_pipeline.machine import choose_device
    from coach_pipeline.training.context import RunContext
    from coach_pipeline.training.turns import take_turn

    with ExitStack() as turn:
        if choose_device(device).kind == "cuda":
            watch(take_turn(turn, RunContext(".", gpus="0"), "coach predict"))
        yield


@contextmanager
def _output(out: Path | None) -> Iterator[TextIO]:
    if out:
        with atomically(out) as partial, partial.open("w") as file:
            yield file
    else:
        yield sys.stdout
