"""The `coach` command. Each command imports what it needs when it runs, to keep --help quick."""

import click

from coach_pipeline.cli import (
    accept,
    datasets,
    drift,
    evaluate,
    image,
    labels,
    models,
    predict,
    runs,
    setup,
    shifts,
    sort,
    sweep,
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
    setup.init,
    sort.sort,
    datasets.check,
    train.train,
    train.demo,
    sweep.sweep,
    train.control,
    predict.predict,
    command.serve,
    trace.trace,
    shifts.shift_report,
    accept.accept,
    evaluate.evaluate,
    evaluate.report,
    labels.prelabel,
    drift.drift,
    labels.review,
    labels.labels,
    models.models,
    runs.runs,
    runs.clean,
    datasets.synthetic,
    datasets.sudoku,
    ui.ui,
    ui.fleet,
    ui.worker,
    setup.doctor,
    setup.webhook,
    image.fetch_base,
    image.image,
):
    main.add_command(_command)
