"""From a server's log to the next images to label: four assets and their sensor."""

import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import dagster as dg

from coach_pipeline.contract.events import Warned
from coach_pipeline.defs import runs
from coach_pipeline.defs.fleet.services import ON_CPU, ON_GPU
from coach_pipeline.defs.metadata import rounded, svg_metadata, table
from coach_pipeline.defs.partitions import Names
from coach_pipeline.defs.stage import Check, Results, stage
from coach_pipeline.home.layout import Home
from coach_pipeline.labelling.batches import DEFAULT_COUNT, NothingToReview, make_batch
from coach_pipeline.labelling.links import BATCH, page_url
from coach_pipeline.labelling.marks import MarkReview, adopt_marks
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers import line
from coach_runtime.errors import CoachError
from coach_runtime.station.log.history import Row, count_parts, disagreements, shadow_totals
from coach_runtime.station.marks import Marks
from coach_runtime.verdicts.drift import PARTS

_REFRESH_SECONDS, _RETRY_SECONDS = 3600, 300
_SHOWN = 50


@stage(kinds={"sqlite"}, op_tags=ON_CPU, output_required=False)
def inspection_log(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The parts that `coach serve` has judged, and the share that it rejected over time."""
    log = project.home.logs(project.name)[0]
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
    windows = line.latest_drift(project.home.logs(project.name)[0], project.name)
    if not windows:
        message = f"{project.name} has too few parts: it takes {PARTS}, and a model with a profile."
        yield dg.MaterializeResult(
            metadata={"finding": message},
            check_results=[dg.AssetCheckResult(passed=True, description=message)],
        )
        return
    run_id = context.run.run_id
    if warning := line.tell_of_drift(project.home, project.name, windows, dagster_run=run_id):
        context.log.warning(warning)
    alarm = line.standing_alarm(windows)
    window = alarm or windows[-1]
    outcome = "has drifted" if alarm else "has not drifted"
    facts: dict[str, Any] = {"finding": f"{project.name} {outcome}. {window['message']}"}
    if alarm:
        facts["next_step"] = line.next_step(project.name)
        facts["review"] = dg.MetadataValue.url(page_url(project.name, BATCH))
    # The asset's page shows only its last run, which must not look like an all-clear.
    others = [name for name in line.drifting_datasets(project.home) if name != project.name]
    if others:
        facts["other_alarms"] = f"These have drifted: {', '.join(others)}. See the asset `status`."
    figures = {"score": window["score"], "version": window["model_version"]}
    facts |= {name: value for name, value in figures.items() if value is not None}
    check = dg.AssetCheckResult(
        passed=not alarm, severity=dg.AssetCheckSeverity.WARN, metadata=facts
    )
    plot = svg_metadata(line.plot_drift(windows), "drift")
    yield dg.MaterializeResult(metadata={**facts, "over_time": plot}, check_results=[check])


@stage(kinds={"onnx"}, op_tags=ON_GPU, output_required=False)
def review_batch(context: dg.AssetExecutionContext, project: Project) -> Results:
    """The line's images that are most worth labelling, model-labelled, to be corrected."""
    if not count_parts(project.home.logs(project.name)[0]):
        context.log.info(f"No part of {project.name} is logged.")
        return
    alarm = line.batch_due(project.home, project.name)
    try:
        done = make_batch(project, DEFAULT_COUNT)
    except NothingToReview as reason:
        line.note_batch(project.home, project.name, alarm)
        context.log.info(str(reason))
        return
    line.note_batch(project.home, project.name, alarm)
    for error in done.errors:
        project.emit(Warned(message=f"Left out. {error}"))
    reasons = Counter(done.batch.reasons.values()).items()
    yield dg.MaterializeResult(
        metadata={
            "review": dg.MetadataValue.url(page_url(project.name, BATCH + done.folder.name)),
            "folder": done.folder,
            "images": len(done.batch.reasons),
            "chosen_from": done.batch.chosen_from,
            "chosen_for": table([{"reason": reason, "images": n} for reason, n in reasons]),
        }
    )


@stage(kinds={"sqlite"}, op_tags=ON_CPU, output_required=False)
def shadow(context: dg.AssetExecutionContext, project: Project) -> Results:
    """Where a candidate that runs in shadow disagrees with the live model, on the line's parts."""
    log = project.home.logs(project.name)[0]
    totals = _latest_shadow(log, project.name)
    if not totals:
        context.log.info(f"No candidate has run beside {project.name}.")
        return
    names = ("run", "live_version", "would_pass", "would_reject", "skipped")
    metadata = {name: totals[name] for name in names if totals[name] is not None}
    metadata["agreed"] = totals["same"] + totals["other_reason"]
    if rows := disagreements(log, totals["candidate"], _SHOWN):
        metadata["latest_disagreements"] = table(rows)
    yield dg.MaterializeResult(metadata=metadata)


def _latest_shadow(log: Path, name: str) -> Row:
    return next((pair for pair in shadow_totals(log) if pair["name"] == name), {})


LINE_STAGES = [inspection_log, drift, review_batch]


def line_sensor(names: Names, job: Any) -> dg.SensorDefinition:
    return dg.SensorDefinition(
        names.of("inspection_logs"),
        evaluation_fn=lambda context: _tick(context, names),
        job=job,
        minimum_interval_seconds=15,
        default_status=dg.DefaultSensorStatus.RUNNING,
        description="Plots each server's log every hour, and at once on drift. Drift, or a verdict "
        "that is marked as wrong, also brings a review batch.",
    )


def _tick(context: dg.SensorEvaluationContext, names: Names) -> dg.SensorResult:
    home = Home()
    seen = json.loads(context.cursor or "{}")
    known = context.instance.get_dynamic_partitions(names.partitions_name)
    idle = set(known) - runs.busy_datasets(context.instance, of_the_line=True)
    requests: list[dg.RunRequest] = []
    news = []
    for name in home.dataset_names():
        try:
            if not any(log.is_dir() for log in home.logs(name)):
                continue
            if name in idle:
                requests += _requests(home, name, seen, names)
            adopt_marks(home, name)
            if count := len(MarkReview(home, name).waiting()):
                news.append(f"{count} mark(s) of {name} wait, at {page_url(name)}")
        except (CoachError, OSError) as error:
            news.append(str(error))
    reason = None if requests else " ".join(news) or "Nothing new."
    return dg.SensorResult(requests, reason, json.dumps(seen))


def _requests(home: Home, name: str, seen: dict[str, Any], names: Names) -> list[dg.RunRequest]:
    """Ask for a run if the log differs from `seen`, its state at the last run, and update that."""
    log = home.logs(name)[0]
    before = seen.get(name, {"parts": 0, "marks": 0, "time": 0})
    waited = time.time() - before["time"]
    alarms = line.alarm_changes(home, name, line.latest_drift(log, name))
    marks = Marks(home.inspections(name)).all()
    compared = _latest_shadow(log, name)
    now: dict[str, Any] = {
        "parts": count_parts(log),
        # The latest one's time, as marks can be taken back. Earlier releases kept none.
        "marks": max((mark.time.timestamp() if mark.time else 1 for mark in marks), default=0),
        "disagreements": compared.get("would_pass", 0) + compared.get("would_reject", 0),
        # An alarm that another run saw first has been told of, and still needs its batch.
        "alarm": alarms.begun[-1]["time"] if alarms.begun else line.batch_due(home, name),
        "time": time.time(),
    }
    # If the run for this alarm failed, it is tried again after a while.
    is_due = now["alarm"] != before.get("alarm") or waited > _RETRY_SECONDS
    known = before.get("disagreements", 0)
    if now["alarm"] and is_due:
        reason = "the images have drifted"
        stages = LINE_STAGES
    elif now["marks"] > before["marks"] and (not before["marks"] or waited > _RETRY_SECONDS):
        reason = "a verdict was marked as wrong"
        stages = LINE_STAGES
    elif now["parts"] != before["parts"] and (alarms.has_ended or waited > _REFRESH_SECONDS):
        reason = "there are new parts"
        stages = LINE_STAGES[:-1]
    elif now["disagreements"] != known and (not known or waited > _RETRY_SECONDS):
        reason = "the candidate in shadow disagrees"
        stages = LINE_STAGES[:-1]
    else:
        return []
    seen[name] = now
    keys = [names.key(stage.name) for stage in (*stages, *([shadow] if compared else ()))]
    tags = {runs.REASON_TAG: reason, "dagster/priority": "1"}  # Ahead of any training.
    return [dg.RunRequest(partition_key=name, asset_selection=keys, tags=tags)]
