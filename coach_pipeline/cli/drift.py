"""`coach drift`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from coach_pipeline.cli import common
from coach_pipeline.cli.common import json_option
from coach_runtime.console import Command, device_option, print_result, say
from coach_runtime.errors import InputError, ModelError

if TYPE_CHECKING:
    from coach_runtime.models.image_model import ImageModel
    from coach_runtime.verdicts.profile import Profile

_SHOWN = 10


@click.command(cls=Command)
@click.argument("model_dir", type=Path)
@click.argument("paths", metavar="IMAGES...", nargs=-1, required=True, type=Path)
@click.option("--reference", type=Path, metavar="DIR", help="Default: the model's training images.")
@click.option("--draw", type=Path, metavar="DIR", help="Save a sheet of the most unlike images.")
@device_option
@json_option
def drift(
    model_dir: Path,
    paths: Sequence[Path],
    reference: Path | None,
    draw: Path | None,
    device: str,
    as_json: bool,
) -> None:
    """Say whether IMAGES are still like those that the model was trained on, and what has changed.

    MODEL_DIR is a model's folder, or a dataset's name for its current model.
    """
    from coach_pipeline.cli.progress import display
    from coach_pipeline.reporting.pictures import save_sheet
    from coach_pipeline.tasks.base import PredictRequest
    from coach_pipeline.tasks.inputs import Inputs
    from coach_runtime.models.drift import DriftDetector, measure_all
    from coach_runtime.models.image_model import ImageModel
    from coach_runtime.verdicts.drift import NEXT_STEP

    recipe, model = common.open_model(model_dir, device)
    if not isinstance(model, ImageModel):
        raise ModelError(f"A model of {recipe.name} takes no images, so it has no drift.")
    errors = []
    names = []
    measured = []
    with display() as show, common.gpu_reserved(device, "coach drift", show):
        inputs = Inputs(PredictRequest(paths, "jsonl", draw=draw, emit=show))
        detector = DriftDetector(model, _profile(model, reference))
        for one, result in inputs.with_results(
            lambda all_: measure_all(model, (partial(one.open, model.reader) for one in all_))
        ):
            if isinstance(result, InputError):
                errors.append(str(result))
            else:
                names.append((one.path, one.position))
                measured.append(result)
    found = detector.compare(measured)
    rows = found.novelty.argsort(kind="stable")[::-1][:_SHOWN].tolist()
    unlike: list[dict[str, Any]] = [
        {"file": names[row][0], **names[row][1], "novelty": round(float(found.novelty[row]), 3)}
        for row in rows
    ]
    stills = [one["file"] for one in unlike if "frame" not in one]
    if draw and stills:
        save_sheet(map(model.reader.open, stills), draw / "most_unlike.jpg")
    lines = [f"Drift. {found.message}" if found.changes else found.message]
    if found.changes:
        review = "`coach review NAME IMAGES` picks some to label for the next model"
        lines.append(f"{NEXT_STEP} If the change is meant, {review}.")
    if unlike:
        lines += ["", "The most unlike, where over 1 is unlike anything seen:"]
        lines += [f"{one['novelty']:6.2f}  {one['file']}" for one in unlike]
    for error in errors:
        say(f"Error: {error}")
    fields = {"ok": not errors, **found.to_dict(), "most_unlike": unlike, "errors": errors}
    print_result(fields, "\n".join(lines), as_json)
    if errors:
        raise SystemExit(1)


def _profile(model: "ImageModel", reference: Path | None) -> "Profile":
    from coach_pipeline.datasets.index.listing import find_images
    from coach_runtime.models.drift import find_profile, make_profile

    if not reference:
        return find_profile(model)
    openers = [partial(model.reader.open, path) for path in find_images([reference])]
    held_out = openers[2::3]
    return make_profile(model, [one for one in openers if one not in held_out], held_out)
