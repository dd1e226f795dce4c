"""From a dataset's folder to a scored model."""

from collections.abc import Iterator
from functools import partial

import dagster as dg

from coach_pipeline.contract import job as files
from coach_pipeline.defs.metadata import model_metadata, present, training_metadata
from coach_pipeline.defs.partitions import datasets
from coach_pipeline.defs.resources import PodmanResource, Projects
from coach_pipeline.home.project import Project
from coach_pipeline.training.run import Run, work_key
from coach_pipeline.training.steps import ParityError

RUN_TAG = "coach/run"  # Names the run folder, for this Dagster run and any re-execution of it.
PARITY_CHECK = "matches_pytorch"

asset = partial(dg.asset, partitions_def=datasets, group_name="coach")
Settings = dg.ResourceParam[Projects]
Materialised = dg.MaterializeResult[None]


def _tagged_id(context: dg.AssetExecutionContext) -> str | None:
    stored = context.instance.get_run_by_id(context.run.run_id)
    return stored.tags.get(RUN_TAG) if stored else None


def _tag(context: dg.AssetExecutionContext, run: Run) -> None:
    context.instance.add_run_tags(context.run.run_id, {RUN_TAG: run.folder.name})


def _trained_run(context: dg.AssetExecutionContext, project: Project) -> Run:
    return project.find_run(_tagged_id(context))


@asset(kinds={"python"})
def dataset(context: dg.AssetExecutionContext, settings: Settings) -> Materialised:
    """A folder in datasets/, with every example read and every label checked."""
    with settings.open(context) as project:
        data = project.read_dataset()
        metadata = present(context, data.summary())
        return dg.MaterializeResult(
            metadata={**metadata, "folder": project.folder, "fingerprint": data.fingerprint},
            data_version=dg.DataVersion(data.fingerprint),
        )


@asset(deps=[dataset], kinds={"pytorch", "podman"})
def training_run(
    context: dg.AssetExecutionContext, settings: Settings, podman: PodmanResource
) -> Materialised:
    """The model, tuned in a container. Values named live_* arrive while it trains."""
    with settings.open(context) as project:
        run = podman.run(context, project.train(_tagged_id(context), partial(_tag, context)))
        return dg.MaterializeResult(
            metadata=training_metadata(run),
            data_version=dg.DataVersion(f"{run.folder.name}-{work_key(run.job())[:12]}"),
        )


@asset(
    deps=[training_run],
    kinds={"onnx", "podman"},
    check_specs=[
        dg.AssetCheckSpec(
            PARITY_CHECK,
            asset="onnx_model",
            blocking=True,
            description="From the same image files, ONNX Runtime finds what PyTorch finds.",
        )
    ],
)
def onnx_model(
    context: dg.AssetExecutionContext, settings: Settings, podman: PodmanResource
) -> Iterator[Materialised | dg.AssetCheckResult]:
    """The best epoch as an ONNX graph, with the manifest and all else that inference needs."""
    with settings.open(context) as project:
        run = _trained_run(context, project)
        try:
            manifest = podman.run(context, project.export(run))
        except ParityError as error:
            yield dg.AssetCheckResult(
                passed=False, metadata=error.parity.measured, description=str(error)
            )
            raise
        yield dg.MaterializeResult(
            metadata=model_metadata(run, manifest),
            check_results=[dg.AssetCheckResult(passed=True, metadata=manifest.parity)],
        )


@asset(deps=[onnx_model], kinds={"onnx"})
def validation_predictions(context: dg.AssetExecutionContext, settings: Settings) -> Materialised:
    """The ONNX model's answers for the validation split. In pictures, labels are white."""
    with settings.open(context) as project:
        summary = project.predict_validation(_trained_run(context, project))
        return dg.MaterializeResult(metadata=present(context, summary))


@asset(deps=[validation_predictions], kinds={"python"})
def evaluation(context: dg.AssetExecutionContext, settings: Settings) -> Materialised:
    """The ONNX model's scores on the validation split, overall and for each class."""
    with settings.open(context) as project:
        run = _trained_run(context, project)
        metadata = present(context, project.evaluate(run))
        return dg.MaterializeResult(metadata={**metadata, "report": run.folder / files.REPORT})


ASSETS = [dataset, training_run, onnx_model, validation_predictions, evaluation]
