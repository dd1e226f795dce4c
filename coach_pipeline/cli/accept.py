"""`coach accept`."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import click

from coach_pipeline.cli import common
from coach_pipeline.cli.common import json_option, set_option
from coach_runtime.console import Command, device_option, print_result, say
from coach_runtime.errors import InputError, ModelError


@click.command(cls=Command)
@click.argument("model_dir", metavar="MODEL", type=Path)
@click.argument("folder", metavar="DIR", type=Path)
@click.option("--goal", help="In place of AIAG's 'escapes <= 2% and false_rejects <= 5%'.")
@click.option(
    "--min-right",
    type=click.FloatRange(1, 100),
    default=90,
    metavar="PERCENT",
    help="The least share of the parts that it must judge rightly. Default: 90.",
)
@click.option("--out", type=Path, metavar="FILE", help="The report. Default: in the home.")
@device_option
@set_option
@json_option
def accept(
    model_dir: Path,
    folder: Path,
    goal: str | None,
    min_right: float,
    out: Path | None,
    device: str,
    assignments: Sequence[str],
    as_json: bool,
) -> None:
    """Run an acceptance test on good/ and other folders. NAME#2.png is a second trial of NAME."""
    from coach_pipeline.acceptance import report
    from coach_pipeline.acceptance.study import Goals, run_study
    from coach_pipeline.cli.overrides import dataset_and_layers
    from coach_pipeline.cli.progress import display
    from coach_pipeline.contract.params import Params
    from coach_pipeline.datasets.options import DatasetOptions
    from coach_pipeline.home.settings import merge_settings, read_options
    from coach_pipeline.outputs import check_output_file
    from coach_pipeline.tasks.options import Goal
    from coach_runtime.locations import exported_name, find_model, home_folder
    from coach_runtime.models.image_model import ImageModel
    from coach_runtime.storage import write_text

    try:
        wanted = Goal.parse(goal)
    except ValueError:
        wanted = None
    if not wanted or wanted.measure:
        raise click.BadParameter(
            "write escapes <= 1%, false_rejects <= 3% or both", None, None, "--goal"
        )
    goals = Goals(effectiveness=min_right / 100, **wanted.for_parts)
    for name in (assignment.partition("=")[0].partition(".")[0] for assignment in assignments):
        if name not in DatasetOptions.model_fields:
            raise InputError(f"--set {name} has no effect here. It only says how to read DIR.")
    if out and folder.resolve() in out.resolve().parents:
        raise InputError(f"{out} is inside {folder}, which coach never changes. Choose another.")
    target = out and check_output_file(out, [folder])
    recipe, model = common.open_model(model_dir, device)
    if not isinstance(model, ImageModel):
        raise ModelError(f"A model of {recipe.name} gives no verdicts on images. Give another.")
    folder, layers = dataset_and_layers(folder, assignments)
    with display() as show, common.gpu_reserved(device, "coach accept", show):
        reading = read_options(merge_settings(layers), Params(), show)
        study = run_study(model, folder, replace(reading, is_for_training=False), goals)

    name, path = find_model(str(model_dir))
    name = exported_name(path) or name
    if not target:
        target = (
            home_folder()
            / "acceptance"
            / f"{Path(name).name}-{datetime.now(UTC):%Y%m%d-%H%M%S}.html"
        )
        target.parent.mkdir(parents=True, exist_ok=True)
    write_text(target, report.as_html(study, model, name, folder))
    for warning in study.warnings:
        say(f"Warning: {warning}")
    about = {"model_version": model.version, "model_sha256": model.sha256, "report": target}
    text = f"{report.as_text(study)}\n{'Report':<15}{target}"
    print_result({"ok": True, **about, **study.as_json()}, text, as_json)
    if study.reasons:
        raise SystemExit(common.NOT_PASSED)
