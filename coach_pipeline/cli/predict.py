"""`coach predict`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import click

from coach_pipeline.cli import common
from coach_pipeline.cli.common import Command, json_option, print_json, say
from coach_pipeline.contract.errors import InputError

if TYPE_CHECKING:
    from coach_pipeline.tasks.detection.outputs import Found, Predictions


@click.command(cls=Command)
@click.argument("model_dir", type=Path)
@click.argument("paths", metavar="IMAGES...", nargs=-1, required=True, type=Path)
@click.option(
    "--prompt", "prompts", multiple=True, help="What to find. Default: the trained classes."
)
@click.option("--min-confidence", type=float, help="From 0 to 1. Default: the model's thresholds.")
@click.option("--max-detections", type=int, default=100, show_default=True, help="For each image.")
@click.option(
    "--device",
    type=click.Choice(["auto", "cuda", "cpu", "tensorrt"]),
    default="auto",
    show_default=True,
)
@click.option(
    "--precision",
    type=click.Choice(["fp32", "fp16", "int8"]),
    help="Default: the one that was chosen for this device.",
)
@click.option(
    "--format",
    "format_",
    type=click.Choice(["coco", "csv", "jsonl"]),
    help="Default: csv or jsonl for a file that ends so, and otherwise coco.",
)
@click.option("--out", type=Path, metavar="FILE", help="Where to write. Default: stdout.")
@click.option("--draw", type=Path, metavar="DIR", help="Also save each image, with what was found.")
@json_option
def predict(
    model_dir: Path,
    paths: Sequence[Path],
    prompts: Sequence[str],
    min_confidence: float | None,
    max_detections: int,
    device: str,
    precision: str | None,
    format_: str | None,
    out: Path | None,
    draw: Path | None,
    as_json: bool,
) -> None:
    """Find objects in IMAGES, which are files or folders.

    A trm model takes JSON Lines files instead, and writes JSON Lines.
    """
    from coach_pipeline.cli.progress import display
    from coach_pipeline.recipes.catalogue import find_recipe
    from coach_pipeline.recipes.detector import DetectorRecipe
    from coach_pipeline.recipes.extras import PredictsFiles
    from coach_pipeline.runtime.detector import DetectorModel
    from coach_pipeline.runtime.model_folder import read_manifest
    from coach_pipeline.runtime.request import ImagePrompt
    from coach_pipeline.tasks.detection.outputs import Predictions, find_images

    common.check_output(out)
    if out and out.resolve() in (path.resolve() for path in paths):
        raise InputError(f"{out} is one of the inputs. Give --out another file.")
    model_dir = model_dir.resolve()  # Once, since `current` may move on at any time.
    recipe = find_recipe(read_manifest(model_dir).recipe)
    if precision and not isinstance(recipe, DetectorRecipe):
        raise InputError(f"{recipe.name} has one precision. Leave --precision out.")
    errors: list[str] = []
    if isinstance(recipe, PredictsFiles):
        if prompts or draw or min_confidence is not None or format_ == "csv":
            raise InputError(
                f"{recipe.name} takes no --prompt, --min-confidence, --draw or csv. Leave them out."
            )
        with common.gpu_reserved(device, "coach predict"), _output(out) as file:
            counts = {"answers": recipe.predict_files(model_dir, paths, file, device)}
        news = f"Wrote {counts['answers']} answers."
    else:
        images = find_images(paths)
        if draw:
            _check_drawing_folder(draw, paths, images)
        requests = [
            ImagePrompt(
                path, prompts or None, min_confidence=min_confidence, max_detections=max_detections
            )
            for path in images
        ]
        if isinstance(recipe, DetectorRecipe):
            model = DetectorModel(recipe.engine(model_dir, device, precision or "auto"))
        else:
            model = recipe.load(model_dir, device=device)
        with common.gpu_reserved(device, "coach predict"), _output(out) as file, display() as show:
            found = Predictions(model, requests, show)
            _write(file, found, format_ or (out.suffix[1:].lower() if out else ""), draw)
        counts, errors = {"images": found.images, "detections": found.detections}, found.errors
        news = f"Found {found.detections} objects in {found.images} images."
    for error in errors:
        say(f"Error: {error}")
    say(news)
    if as_json and out:
        print_json({"ok": not errors, "out": out, **counts, "errors": errors})
    if errors:
        raise SystemExit(1)


def _write(file: TextIO, predictions: "Predictions", format_: str, draw: Path | None) -> None:
    from coach_pipeline.tasks.detection import outputs

    found = _drawn(predictions, draw) if draw else predictions
    if format_ == "csv":
        outputs.write_table(file, found)
    elif format_ == "jsonl":
        outputs.write_lines(file, found)
    else:
        outputs.write_coco(file, found, predictions)


def _check_drawing_folder(folder: Path, paths: Sequence[Path], images: Sequence[Path]) -> None:
    real, sources = folder.resolve(), {image.parent.resolve() for image in images}
    among_inputs = any(real.is_relative_to(path.resolve()) for path in paths)
    if among_inputs or any(source.is_relative_to(real) for source in sources):
        raise InputError(f"{folder} holds the images, or lies among them. Give --draw another.")
    folder.mkdir(parents=True, exist_ok=True)


def _drawn(predictions: "Predictions", folder: Path) -> "Found":
    from coach_pipeline.contract.atomic import atomically
    from coach_pipeline.tasks.detection.previews import draw_found

    for name, found in predictions:
        picture = draw_found(predictions.root / name, found, list(predictions.categories.values()))
        path = folder / (name if name.endswith(".jpg") else f"{name}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomically(path) as partial:
            picture.save(partial, "JPEG", quality=90)
        yield name, found


@contextmanager
def _output(out: Path | None) -> Iterator[TextIO]:
    from coach_pipeline.contract.atomic import atomically

    if out:
        with (
            atomically(out) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            yield file
    else:
        yield sys.stdout
