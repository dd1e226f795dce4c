"""The export stage: ONNX graphs, their check against PyTorch, a precision, thresholds, a profile.

Only then is model.json written, so a folder that has one holds a whole model.
"""

from dataclasses import replace
from typing import Any

from coach_pipeline.contract.events import Notice, Warned
from coach_pipeline.contract.job import Job
from coach_pipeline.reporting.summary import Parity
from coach_pipeline.stages import calibration
from coach_pipeline.stages.active_run import ActiveRun
from coach_pipeline.stages.precisions import choose_precisions
from coach_pipeline.stages.untuned import export_request, exporting_untuned_meanwhile
from coach_pipeline.tasks.image_task import ImageTask
from coach_pipeline.training.run_folder import EXPORTED, SCORED
from coach_runtime import files
from coach_runtime.errors import ModelError, NewerFormat
from coach_runtime.models.folder import ModelFolder, require_whole
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import altered_files


class ParityError(ModelError):
    def __init__(self, parity: Parity) -> None:
        super().__init__(
            "The ONNX model disagrees with PyTorch, so it was removed: "
            f"{'; '.join(parity.faults)}. The trained weights are safe in {files.WEIGHTS}. Try "
            "device: cpu, and run `coach doctor` to check ONNX Runtime."
        )
        self.parity = parity


def export(active: ActiveRun, keeps_thresholds: bool = False) -> Manifest:
    """Export the model if need be, and renew thresholds and rules that settings have outdated."""
    with active.working_on("export"):
        manifest = active.manifest or _exported_before(active)
        if manifest and (keeps_thresholds or active.is_calibrated):
            return manifest
        try:
            active.adopt(manifest or _export_anew(active))
            task = active.task
            if isinstance(task, ImageTask):
                if not manifest:
                    calibration.describe_frames(active, task)
                calibration.calibrate(active, task, manifest)
            elif active.rules.rules.given:
                task.check_rules(active.splits["valid"], active.rules.rules)
        except BaseException:
            if not manifest:
                active.run.remove(*EXPORTED)
                active.manifest = active.model = None
            raise
        active.is_calibrated = True
        chosen = active.manifest
        assert chosen
        if chosen != manifest:
            active.run.remove(files.GATE, files.REPORT, files.EVALUATION, files.METRICS)
            chosen.write(active.run.folder)
        return chosen


def _exported_before(active: ActiveRun) -> Manifest | None:
    if not active.run.has(files.MANIFEST):
        return None
    try:
        manifest = Manifest.read(active.run.folder)
        require_whole(active.run.folder, manifest.hashes)
        if manifest.was_edited:
            raise ModelError(f"{active.path(files.MANIFEST)} has changed since coach wrote it.")
        if manifest.recipe != active.recipe.name:
            raise ModelError(f"{active.path(files.MANIFEST)} names another recipe.")
        active.model = active.load(active.recipe, ModelFolder(active.run.folder, manifest))
    except NewerFormat:
        raise
    except ModelError as error:
        active.emit(Warned(message=f"Exporting the model again. {error}"))
        return None
    active.manifest = manifest
    return manifest


def _export_anew(active: ActiveRun) -> Manifest:
    run = active.run
    record = run.record()
    valid = active.splits["valid"]
    if altered := altered_files(run.folder, record.artifacts):
        raise ModelError(f"{run.folder / altered[0]} is missing or damaged. Train again.")
    run.remove(*EXPORTED, *SCORED)
    active.seen_by_graph.clear()
    request = export_request(active, run.job())
    with exporting_untuned_meanwhile(active):
        result = active.runner.run(request)
    lineage = lineage_of(record.job, record.results.get("changes", []))
    fields = result.results or {}
    if isinstance(active.task, ImageTask):
        fields = fields | active.task.describe_data(active.splits)
    folder = ModelFolder(
        run.folder, Manifest(active.recipe.name, result.artifacts, {}, lineage, fields)
    )

    active.emit(Notice(message="Checking the ONNX model against PyTorch."))
    active.model = active.load(active.recipe, folder, "fp32")
    parity = active.task.check_parity(
        run.folder,
        active.model,
        valid,
        lambda: active.predict(active.task, active.model or active.own_model(), valid).predictions,
    )
    if parity.faults:
        raise ParityError(parity)
    return replace(choose_precisions(active, folder), parity=parity.measured)


def lineage_of(job: Job, changes: list[dict[str, Any]]) -> dict[str, Any]:
    """Describe how a model was made. `changes` are the live commands, with their steps."""
    weights = job.base.model_dump(exclude={"folder"}) if job.base else {}
    if job.initial_sha256:
        weights["initial_sha256"] = job.initial_sha256
    how = job.model_dump(include={"dataset_fingerprint", "runner", "image_digest", "device"})
    what = {"base_weights": weights, "params": job.params_in_effect, "seed": job.params.get("seed")}
    return how | what | {"processes": job.processes, "changes": changes}
