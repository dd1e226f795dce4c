"""The `coach` command. Each command imports what it needs when it runs, to keep --help quick."""

import click

from coach_pipeline.cli import (
    check,
    control,
    doctor,
    drift,
    evaluate,
    fleet,
    image,
    init,
    labels,
    models,
    predict,
    prelabel,
    runs,
    sweep,
    synthetic,
    trace,
    train,
    ui,
)
from coach_runtime.station import command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="coach-pipeline")
def main() -> None:
    """Turn a folder of images into a scored ONNX model."""


for _command in (
    init.init,
    check.check,
    train.train,
    train.demo,
    sweep.sweep,
    control.control,
    predict.predict,
    command.serve,
    trace.trace,
    evaluate.evaluate,
    evaluate.report,
    prelabel.prelabel,
    drift.drift,
    labels.review,
    labels.labels,
    models.models,
    runs.runs,
    runs.clean,
    synthetic.synthetic,
    synthetic.sudoku,
    ui.ui,
    fleet.fleet,
    fleet.worker,
    doctor.doctor,
    image.fetch_base,
    image.image,
):
    main.add_command(_command)
