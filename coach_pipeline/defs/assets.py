"""From a dataset's folder to a promoted model."""

from functools import partial
from typing import Any

import dagster as dg

from coach_pipeline.automation import attempts
from coach_pipeline.contract import files
from coach_pipeline.contract.hashes import file_sha256, json_sha256
from coach_pipeline.datasets.checks.problems import DatasetRefused
from coach_pipeline.defs import dataset_checks
from coach_pipeline.defs.metadata import (
    listening_result,
    model_metadata,
    present,
    promotion_metadata,
    training_metadata,
    version_metadata,
)
from coach_pipeline.defs.resources import PodmanResource, Projects, attempt_id, tagged_run
from coach_pipeline.defs.runs import RUN_TAG
from coach_pipeline.defs.stage import Check, Results, stage
from coach_pipeline.deployment.fleet.queues import ON_CPU, ON_GPU, ON_GPU_LAST
from coach_pipeline.execution.run_folder import Run, work_key
from coach_pipeline.execution.sources import source_sha256
from coach_pipeline.pipeline.evaluation import report_on_run
from coach_pipeline.pipeline.prelabelling import prelabel_project, unlabelled_folder
from coach_pipeline.pipeline.project import Project
from coach_pipeline.pipeline.promotion import promote
from coach_pipeline.pipeline.steps import ParityError


def _tag(context: dg.AssetExecutionContext, run: Run) -> None:
    context.instance.add_run_tags(context.run.run_id, {RUN_TAG: run.folder.name})


def _trained_run(context: dg.AssetExecutionContext, project: Project) -> Run:
    return project.find_run(tagged_run(context))


def _version_of(run: Run, name: str) -> dg.DataVersion:
    return dg.DataVersion(f"{run.folder.name}-{file_sha256(run.folder / name)[:12]}")


@stage(*dataset_checks.CHECKS, kinds={"python"}, op_tags=ON_CPU)
def dataset(
    context: dg.AssetExecutionContext, settings: Projects, podman: PodmanResource
) -> Results:
    """A folder or zip file in datasets/, with every example read and every label checked."""
    with settings.open(context, first=True) as project:
        try:
            data = project.read_dataset(podman.reporter(context))
        except DatasetRefused as error:
            yield from dataset_checks.results(error.problems)
            raise
        metadata = present(context, data.summary())
        yield dg.MaterializeResult(
            check_results=list(dataset_checks.results(getattr(data, "_problems", None))),
            metadata={**metadata, "folder": project.folder, "fingerprint": data.fingerprint},
            data_version=dg.DataVersion(data.fingerprint),
        )


@stage(kinds={"pytorch", "podman"}, op_tags=ON_GPU_LAST, code_version=source_sha256()[:12])
def training_run(
    context: dg.AssetExecutionContext, settings: Projects, podman: PodmanResource
) -> Results:
    """The model, tuned in a container. To watch its loss fall, open the run."""
    with settings.open(context) as project:
        run = podman.run(context, project.train(tagged_run(context), partial(_tag, context)))
        yield dg.MaterializeResult(
            metadata=training_metadata(run),
            data_version=dg.DataVersion(f"{run.folder.name}-{work_key(run.job())[:12]}"),
        )


@stage(
    Check(
        "matches_pytorch",
        "From the same image files, ONNX Runtime finds what PyTorch finds.",
        blocking=True,
    ),
    kinds={"onnx", "podman"},
    op_tags=ON_GPU,
)
def onnx_model(
    context: dg.AssetExecutionContext, settings: Projects, podman: PodmanResource
) -> Results:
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
            data_version=dg.DataVersion(json_sha256(manifest.hashes)),
        )


@stage(kinds={"onnx"}, op_tags=ON_GPU)
def validation_predictions(
    context: dg.AssetExecutionContext, settings: Projects, podman: PodmanResource
) -> Results:
    """The ONNX model's answers for the validation split. In pictures, labels are white."""
    with settings.open(context) as project:
        run = _trained_run(context, project)
        summary = podman.run(context, project.predict_validation(run))
        yield dg.MaterializeResult(
            metadata=present(context, summary), data_version=_version_of(run, files.PREDICTIONS)
        )


@stage(
    Check("listens_to_prompts", "Prompts for things that are not there find nothing."),
    kinds={"python"},
    op_tags=ON_GPU,  # It runs the model on `test`, and the untuned one beside it.
)
def evaluation(
    context: dg.AssetExecutionContext, settings: Projects, podman: PodmanResource
) -> Results:
    """The verdict, scores and thresholds. `coach report NAME` opens the whole report."""
    with settings.open(context) as project:
        run = _trained_run(context, project)
        findings = podman.run(context, report_on_run(project, run))
        metadata = present(context, findings.scores)
        yield dg.MaterializeResult(
            check_results=[listening_result(findings.listening)],
            metadata={**metadata, "report": run.folder / files.REPORT},
            data_version=_version_of(run, files.METRICS),
        )


@stage(
    Check(
        "passes_gate",
        "On the same images, the new model beats the untuned one, is no worse than the current "
        "one, and loses no class.",
    ),
    kinds={"onnx"},
    op_tags=ON_GPU,
    output_required=False,
)
def promoted_model(
    context: dg.AssetExecutionContext, settings: Projects, podman: PodmanResource
) -> Results:
    """The live model, in models/NAME/current. A new one replaces it only through the gate."""
    with settings.open(context) as project:
        if not project.settings.promote:
            reason = "promote is off, so only `coach models promote` changes the current model."
            attempts.end(project, attempt_id(context))
            yield _not_promoted(context, {"decision": reason})
            return
        promotion = podman.run(context, promote(project, _trained_run(context, project)))
        attempts.end(project, attempt_id(context))
        if warning := promotion.announce(project.home, dagster_run=context.run.run_id):
            context.log.warning(warning)
        metadata = promotion_metadata(promotion)
        if (version := promotion.verdict.version) is None:
            yield _not_promoted(context, metadata)
            return
        context.log.info(promotion.message)
        yield dg.MaterializeResult(
            metadata=metadata | version_metadata(project.registry, version),
            check_results=[dg.AssetCheckResult(passed=True, metadata=metadata)],
            data_version=dg.DataVersion(f"version {version}"),
        )


def _not_promoted(
    context: dg.AssetExecutionContext, metadata: dict[str, Any]
) -> dg.AssetCheckResult:
    """The run succeeds. Only the observation stays with the partition, so both say why."""
    context.log.warning(metadata["decision"])
    context.log_event(
        dg.AssetObservation(context.asset_key, partition=context.partition_key, metadata=metadata)
    )
    return dg.AssetCheckResult(passed=False, severity=dg.AssetCheckSeverity.WARN, metadata=metadata)


@stage(kinds={"onnx"}, op_tags=ON_GPU, output_required=False)
def prelabels(
    context: dg.AssetExecutionContext, settings: Projects, podman: PodmanResource
) -> Results:
    """The images in the dataset's unlabeled/, model-labelled, to correct in a labelling tool."""
    with settings.open(context) as project:
        if not (images := unlabelled_folder(project.folder)):
            context.log.info(f"{project.name} has no images in an unlabeled/ folder.")
            return
        done = prelabel_project(project, images, podman.reporter(context))
        for error in done.errors[:20]:
            context.log.warning(error)
        counts = {"images": done.images, "objects": done.objects, "unreadable": len(done.errors)}
        yield dg.MaterializeResult(metadata={"coco_file": done.path, **counts})


TO_TRAINING = [dataset, training_run]
TO_PROMOTION = [*TO_TRAINING, onnx_model, validation_predictions, evaluation, promoted_model]
STAGES = [*TO_PROMOTION, prelabels]
