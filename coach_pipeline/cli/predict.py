"""`coach predict`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

import click

from coach_pipeline.cli import common
from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, print_json, say, stop_on_signals
from coach_runtime.errors import InputError


@click.command(cls=Command)
@click.argument("model_dir", type=Path)
@click.argument("paths", metavar="IMAGES...", nargs=-1, required=True, type=Path)
@click.option(
    "--prompt", "prompts", multiple=True, help="What to find. Default: the trained classes."
)
@click.option("--min-confidence", type=float, help="From 0 to 1. Default: the model's thresholds.")
@click.option(
    "--max-detections",
    type=int,
    help="For each image. Default: at the model's thresholds, no limit.",
)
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
    type=click.Choice(["coco", "csv", "jsonl", "verdicts"]),
    help="Default: csv or jsonl for a file that ends so, and otherwise coco or verdicts.",
)
@click.option("--out", type=Path, metavar="FILE", help="Where to write. Default: stdout.")
@click.option("--draw", type=Path, metavar="DIR", help="Also save each image, with what was found.")
@click.option("--allow-edited", is_flag=True, help="Run a model whose files were changed by hand.")
@json_option
def predict(
    model_dir: Path,
    paths: Sequence[Path],
    prompts: Sequence[str],
    min_confidence: float | None,
    max_detections: int | None,
    device: str,
    precision: str | None,
    format_: str | None,
    out: Path | None,
    draw: Path | None,
    allow_edited: bool,
    as_json: bool,
) -> None:
    """Find objects in IMAGES, or judge each as a part. They are images, folders or videos.

    MODEL_DIR is a model's folder, or a dataset's name for its current model.
    A trm model takes JSON Lines files instead, and writes JSON Lines.
    """
    from coach_pipeline.cli.progress import display
    from coach_pipeline.outputs import check_output_file
    from coach_pipeline.tasks.base import PredictRequest

    target = out and check_output_file(out, paths)
    recipe, model = common.open_model(model_dir, device, precision or "auto", allow_edited)
    formats = recipe.task.formats
    suffix = out.suffix[1:].lower() if out else ""
    format_ = format_ or (suffix if suffix in formats else formats[0])
    if format_ == "verdicts" and format_ not in formats:
        raise InputError(f"{recipe.name} gives no verdicts. Use --format {formats[0]}.")
    stop_on_signals()
    with (
        display() as show,
        common.gpu_reserved(device, "coach predict", show),
        _output(target, has_lines=format_ != "coco" or "coco" not in formats) as file,
    ):
        request = PredictRequest(
            paths, format_, prompts, min_confidence, max_detections, draw, show
        )
        counts = recipe.task.predict_files(model, request, file)
    errors = counts.setdefault("errors", [])
    for error in errors:
        say(f"Error: {error}")
    said = (f"{n:,} {name}" for name, n in counts.items() if n and name != "errors")
    say(f"Done: {', '.join(said) or 'nothing'}.")
    if as_json and out:
        print_json({"ok": not errors, "out": out, **counts})
    if errors:
        raise SystemExit(1)


@contextmanager
def _output(out: Path | None, has_lines: bool) -> Iterator[TextIO]:
    """Open the output. Lines stay if the command is stopped, and one document is all or nothing."""
    from coach_runtime.storage import atomically

    if not out:
        yield sys.stdout
    elif has_lines:
        try:  # Lazily, so that a command that fails at once replaces nothing.
            with click.open_file(out, "w", "utf-8", "backslashreplace", lazy=True) as lines:
                yield cast(TextIO, lines)
                lines.write("")
        except click.FileError as error:
            raise InputError(error.format_message()) from error
    else:
        with (
            atomically(out) as partial,
            partial.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            yield file
