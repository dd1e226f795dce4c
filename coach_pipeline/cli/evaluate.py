"""`coach evaluate` and `coach report`."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import click

from coach_pipeline.cli import common
from coach_pipeline.cli.common import json_option, set_option
from coach_runtime.console import Command, device_option, print_result
from coach_runtime.errors import InputError, ModelError

if TYPE_CHECKING:
    from coach_runtime.models.model import Model


@click.command(cls=Command)
@click.argument("model_dir", type=Path)
@click.argument("folder", metavar="DATASET", type=Path)
@click.option(
    "--split",
    type=click.Choice(["train", "valid", "test"]),
    help="Default: valid, or else test, or else all of a dataset that has no splits.",
)
@click.option("--out", type=Path, metavar="FILE", help="Write the HTML report there too.")
@device_option
@set_option
@json_option
def evaluate(
    model_dir: Path,
    folder: Path,
    split: str | None,
    out: Path | None,
    device: str,
    assignments: Sequence[str],
    as_json: bool,
) -> None:
    """Score any model on any dataset, at the model's own thresholds. It changes neither."""
    from coach_pipeline.cli.overrides import dataset_and_layers
    from coach_pipeline.cli.progress import display
    from coach_pipeline.cli.tables import scores_text
    from coach_pipeline.contract.params import Params
    from coach_pipeline.home.goals import carried_layer
    from coach_pipeline.home.settings import merge_params, merge_settings, read_options
    from coach_pipeline.outputs import check_output_file
    from coach_pipeline.stages.evaluation import evaluate_on
    from coach_runtime.storage import write_text

    if out and folder.resolve() in out.resolve().parents:
        raise InputError(f"{out} is inside the dataset, which coach never changes. Choose another.")
    target = out and check_output_file(out, [folder])
    recipe, model = common.open_model(model_dir, device)
    folder, layers = dataset_and_layers(folder, assignments)
    merge_params(layers[-1:], recipe.params_type)  # The files' may be another model's.
    *stored, given = layers
    carried = carried_layer(model.folder.manifest, stored, given)
    settings = merge_settings([*stored, carried, given])
    with display() as show, common.gpu_reserved(device, "coach evaluate", show):
        reading = replace(read_options(settings, Params(), show), is_for_training=False)
        live = _live_model(model, device) if out and settings.compare else None
        split, evaluation = evaluate_on(recipe, model, folder, split, reading, settings, live)
    if target:
        write_text(target, evaluation.page)
    text = f"On {split}: {scores_text(evaluation.metrics)}"
    if out:
        text += f"\n\nReport    {out}"
    result = {"split": split, "metrics": evaluation.metrics, "reasons": evaluation.reasons}
    print_result({"ok": True, **result, "report": out}, text, as_json)
    if evaluation.reasons:
        raise SystemExit(common.NOT_PASSED)


def _live_model(model: "Model", device: str) -> "Model | None":
    """Open the live model of the home's dataset that this one was trained for, if it is another."""
    from coach_pipeline.home.layout import Home

    home = Home()
    parents = model.folder.path.resolve().parents
    for registry in home.registries():
        places = registry.folder.resolve(), home.runs(registry.folder.name).resolve()
        live = registry.live_manifest() if any(place in parents for place in places) else None
        if live and live.identity != model.folder.manifest.identity:
            return cast("Model", common.open_model(registry.current, device)[1])
    return None


@click.command(cls=Command)
@click.argument("run")
@json_option
def report(run: str, as_json: bool) -> None:
    """Open a run's report in the browser. RUN is its folder or id, or its dataset's name."""
    import webbrowser

    from coach_pipeline.home.layout import Home
    from coach_runtime import files

    path = Home().find_run(run).folder / files.REPORT
    if not path.is_file():
        raise ModelError(f"{path.parent} has no report yet. Materialise its evaluation.")
    print_result({"report": path}, path, as_json)
    # Without a screen, Python would start a text browser that waits for keys.
    has_display = any(name in os.environ for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))
    has_screen = has_display or sys.platform != "linux"
    if has_screen and not as_json:
        webbrowser.open(path.as_uri())
