"""From a server's log to the next images to label. Where there is no log, they do nothing."""

from collections import Counter

import dagster as dg

from coach_pipeline.contract.events import Warned
from coach_pipeline.defs.fleet.queues import ON_CPU, ON_GPU
from coach_pipeline.defs.metadata import rounded, svg_metadata, table
from coach_pipeline.defs.stage import Check, Results, stage
from coach_pipeline.labelling.batches import DEFAULT_COUNT, NothingToReview, make_batch
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers import line
from coach_runtime.station.drift_window import PARTS
from coach_runtime.station.log_history import count_parts


@stage(kinds={"sqlite"}, op_tags=ON_CPU, output_required=False)
def inspection_log(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The parts that `coach serve` has judged, and the share that it rejected over time."""
    log = project.home.inspections(project.name)
    groups = line.reject_rates(log)
    if not groups:
        context.log.info(f"No part of {project.name} is logged in {log}.")
        return
    shown = sum(one["parts"] for one in groups)
    rates = {
        "reject_rate": sum(one["nok"] for one in groups) / shown,
        "error_rate": sum(one["error"] for one in groups) / shown,
    }
    plot = svg_metadata(line.plot_rates(groups), "reject rate")
    counts = {"parts": count_parts(log), "parts_shown": shown, "last_part": groups[-1]["time"]}
    yield dg.MaterializeResult(metadata={"over_time": plot, **rounded(rates), **counts})


@stage(
    Check("no_drift", "The latest parts are like those that the model was trained on."),
    kinds={"sqlite"},
    op_tags=ON_CPU,
    output_required=False,
)
def drift(context: dg.AssetExecutionContext, project: Project) -> Results:
    """How far each 50 parts were from the training images. A score of 1 or more is an alarm."""
    windows = line.latest_drift(project.home.inspections(project.name))
    if not windows:
        message = f"Too few to tell: it takes {PARTS} parts, and a model with a profile."
        yield dg.MaterializeResult(
            metadata={"finding": message},
            check_results=[dg.AssetCheckResult(passed=True, description=message)],
        )
        return
    run_id = context.run.run_id
    if warning := line.tell_of_drift(project.home, project.name, windows, dagster_run=run_id):
        context.log.warning(warning)
    last = windows[-1]
    facts = {"finding": last["message"], "score": last["score"], "version": last["model_version"]}
    facts = {name: value for name, value in facts.items() if value is not None}
    check = dg.AssetCheckResult(
        passed=not last["drifted"], severity=dg.AssetCheckSeverity.WARN, metadata=facts
    )
    plot = svg_metadata(line.plot_drift(windows), "drift")
    yield dg.MaterializeResult(metadata={**facts, "over_time": plot}, check_results=[check])


@stage(kinds={"onnx"}, op_tags=ON_GPU, output_required=False)
def review_batch(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The line's images that are most worth labelling, model-labelled, for `coach labels add`."""
    if not count_parts(project.home.inspections(project.name)):
        context.log.info(f"No part of {project.name} is logged.")
        return
    try:
        done = make_batch(project, DEFAULT_COUNT)
    except NothingToReview as reason:
        context.log.info(str(reason))
        return
    for error in done.errors:
        project.emit(Warned(message=f"Left out. {error}"))
    reasons = Counter(done.batch.reasons.values()).items()
    yield dg.MaterializeResult(
        metadata={
            "folder": done.folder,
            "images": len(done.batch.reasons),
            "chosen_from": done.batch.chosen_from,
            "chosen_for": table([{"reason": reason, "images": n} for reason, n in reasons]),
        }
    )


LINE_STAGES = [inspection_log, drift, review_batch]
