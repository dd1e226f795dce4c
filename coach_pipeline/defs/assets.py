"""From a dataset's folder to a promoted model."""

from typing import Any

import dagster as dg

from coach_pipeline.contract.events import Warned
from coach_pipeline.datasets.checks.problems import DatasetRefused
from coach_pipeline.defs import metadata
from coach_pipeline.defs.fleet.services import ON_CPU, ON_GPU, ON_GPU_LAST
from coach_pipeline.defs.resources import attempt_id, tagged_run
from coach_pipeline.defs.runs import RUN_TAG
from coach_pipeline.defs.stage import Check, Results, stage
from coach_pipeline.home.weights import share_weights
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.stages.evaluation import evaluate
from coach_pipeline.stages.export import ParityError, export
from coach_pipeline.stages.predictions import predict
from coach_pipeline.stages.prelabelling import prelabel, unlabelled_folder
from coach_pipeline.stages.project import Project
from coach_pipeline.stages.promotion import announce, promote
from coach_pipeline.tasks.base import problems_of
from coach_pipeline.training.run_folder import Run, work_key
from coach_pipeline.triggers import attempts
from coach_runtime import files
from coach_runtime.storage import file_sha256

PROMOTE_IS_OFF = "promote is off, so only `coach models promote` changes the current model."
_DATASET_CHECKS = [
    Check(name, text, blocking=True) for name, (text, _) in metadata.DATASET_CHECKS.items()
]


@stage(*_DATASET_CHECKS, kinds={"python"}, op_tags=ON_CPU)
def dataset(context: dg.AssetExecutionContext, project: Project) -> Results:
    """A folder or zip file in datasets/, with every example read and every label checked."""
    try:
        data = project.dataset
    except DatasetRefused as error:
        yield from metadata.dataset_check_results(error.problems)
        raise
    summary = data.summary()
    shown = metadata.summary_metadata(summary)
    for warning in project.warnings(summary):
        project.emit(Warned(message=warning))
    source = project.home.source(project.name)
    yield dg.MaterializeResult(
        check_results=list(metadata.dataset_check_results(problems_of(data))),
        metadata={**shown, "folder": source, "fingerprint": data.fingerprint},
        data_version=dg.DataVersion(data.fingerprint),
    )


@stage(kinds={"pytorch", "podman"}, op_tags=ON_GPU_LAST)
def training_run(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The model, tuned in a container. To watch its loss fall, open the run."""

    def tag(run: Run) -> None:
        context.instance.add_run_tags(context.run.run_id, {RUN_TAG: run.folder.name})

    run = project.train(tagged_run(context), tag)
    yield dg.MaterializeResult(
        metadata=metadata.training_metadata(run),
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
def onnx_model(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The best epoch as an ONNX graph, with its thresholds and all else that inference needs."""
    active = _trained(context, project)
    try:
        manifest = export(active)
    except ParityError as error:
        measured = metadata.rounded(error.parity.measured)
        yield dg.AssetCheckResult(passed=False, metadata=measured, description=str(error))
        raise
    measured = metadata.rounded(manifest.parity)
    artifacts = metadata.artifacts_table(active.run, manifest.hashes)
    yield dg.MaterializeResult(
        metadata={"model_dir": active.run.folder, "artifacts": artifacts},
        check_results=[dg.AssetCheckResult(passed=True, metadata=measured)],
        data_version=dg.DataVersion(manifest.identity),
    )


@stage(kinds={"onnx"}, op_tags=ON_GPU)
def validation_predictions(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The ONNX model's answers for the validation split. In pictures, labels are white."""
    active = _trained(context, project)
    summary = predict(active, export(active, keeps_thresholds=True))
    yield dg.MaterializeResult(
        metadata=metadata.present(context, summary),
        data_version=_version_of(active.run, files.PREDICTIONS),
    )


@stage(
    Check("listens_to_prompts", "Prompts for things that are not there find nothing."),
    kinds={"python"},
    op_tags=ON_GPU,  # It runs the model on `test`, and the untuned one beside it.
)
def evaluation(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The verdict, scores and thresholds. Under `coach ui`, open_report shows the whole report."""
    active = _trained(context, project)
    result = evaluate(active)
    about = metadata.evaluation_metadata(project.name, result, project.registry.current_number())
    yield dg.MaterializeResult(
        check_results=[metadata.prompt_check_result(result.assessment.prompt_check)],
        metadata=about | metadata.present(context, result.assessment.summary) | about,
        data_version=_version_of(active.run, files.METRICS),
    )


@stage(
    Check(
        "passes_gate",
        "The new model meets its goals, finds every class, and is no worse than the current one.",
    ),
    kinds={"onnx"},
    op_tags=ON_GPU,
    output_required=False,
)
def promoted_model(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The live model, in models/NAME/current. A refusal shows under Partitions and Checks."""
    promotion = None
    if project.settings.promote:
        promotion = promote(_trained(context, project), project.registry)
    share_weights(project.home, project.name)
    attempts.end(project, attempt_id(context))
    shown = {"decision": PROMOTE_IS_OFF}
    if promotion:
        if warning := announce(project.home, promotion, dagster_run=context.run.run_id):
            context.log.warning(warning)
        shown = metadata.promotion_metadata(promotion, project.registry)
    if promotion and promotion.version:
        context.log.info(promotion.message)
        yield dg.MaterializeResult(
            metadata=shown,
            check_results=[_gate_result(not promotion.reasons, shown)],
            data_version=dg.DataVersion(f"version {promotion.version}"),
        )
    else:
        # The run succeeds. Only an observation stays with the partition, so it says why too.
        context.log.warning(shown["decision"])
        metadata.observe(context, shown)
        yield _gate_result(False, shown)


@stage(kinds={"onnx"}, op_tags=ON_GPU, output_required=False)
def prelabels(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The images in the dataset's unlabeled/, model-labelled, to correct in a labelling tool."""
    images = unlabelled_folder(project.folder)
    if not images:
        context.log.info(f"{project.name} has no images in an unlabeled/ folder.")
        return
    done = prelabel(project, images)
    for error in done.errors:
        project.emit(Warned(message=error))
    counts = {"images": done.images, "objects": done.objects, "unreadable": len(done.errors)}
    yield dg.MaterializeResult(metadata={"coco_file": done.path, **counts})


TO_TRAINING = [dataset, training_run]
TO_PROMOTION = [*TO_TRAINING, onnx_model, validation_predictions, evaluation, promoted_model]
STAGES = [*TO_PROMOTION, prelabels]


def _trained(context: dg.AssetExecutionContext, project: Project) -> ActiveRun:
    return project.activate(project.find_run(tagged_run(context)))


def _version_of(run: Run, name: str) -> dg.DataVersion:
    return dg.DataVersion(f"{run.folder.name}-{file_sha256(run.folder / name)[:12]}")


def _gate_result(passed: bool, shown: dict[str, Any]) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(passed=passed, severity=dg.AssetCheckSeverity.WARN, metadata=shown)
