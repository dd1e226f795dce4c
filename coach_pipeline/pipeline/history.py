"""Runs and versions, described for `coach runs` and `coach models`."""

import json
from contextlib import suppress
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.events import Failed, Started
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.registry.gate import Verdict
from coach_pipeline.registry.versions import Registry


def read_metrics(run: Run) -> dict[str, Any]:
    """Without the fields that only describe the file."""
    with suppress(FileNotFoundError):
        try:
            metrics: dict[str, Any] = json.loads((run.folder / files.METRICS).read_bytes())
            return {k: v for k, v in metrics.items() if k not in ("format_version", "split")}
        except (ValueError, AttributeError) as error:
            raise ModelError(
                f"{run.folder / files.METRICS} is damaged. Materialise evaluation again."
            ) from error
    return {}


def describe_run(run: Run) -> dict[str, Any]:
    """A damaged run is described as such, so that it hides no other."""
    known = {"dataset": run.folder.parent.name, "run": run.folder.name, "run_dir": run.folder}
    try:
        job = run.job()
        status, reason = run_status(run)
        return known | {
            "status": status,
            "reason": reason,
            "model": job.recipe,
            "seconds": round(run.record().seconds) if run.has(files.TRAINING) else None,
            "metrics": read_metrics(run),
            "params": job.params,
            "dataset_fingerprint": job.dataset_fingerprint,
            "base_weights": job.base and job.base.source,
            "image_digest": job.image_digest,
            "device": job.device,
        }
    except ModelError as error:
        return known | {"status": "damaged", "reason": str(error), "metrics": {}, "params": {}}


def run_status(run: Run) -> tuple[str, str | None]:
    """One word, and perhaps a reason."""
    if run.is_at_work:
        return "running", None
    if run.has(files.VERDICT):
        verdict = Verdict.read(run.folder / files.VERDICT)
        if verdict.version is None:
            return "refused", " ".join(verdict.faults)
        return "promoted", f"It is version {verdict.version}."
    if run.has(files.MANIFEST):
        return "scored" if run.has(files.METRICS) else "exported", None
    failure = None
    for event in run.events() if run.has(files.EVENTS) else ():
        if isinstance(event, Started | Failed):
            failure = event if isinstance(event, Failed) else None
    if failure and failure.error != "Interrupted":
        return "failed", failure.message
    return "trained" if run.has(files.TRAINING) else "stopped", failure.message if failure else None


def describe_versions(registry: Registry) -> list[dict[str, Any]]:
    current = registry.current_number()
    return [
        {
            "dataset": registry.folder.name,
            "version": version.number,
            "current": version.number == current,
            "rolled_back": registry.was_rolled_back(version.number),
            "forced": bool(version.verdict.faults),
            "run": version.run,
            "created": f"{version.created:%Y-%m-%dT%H:%M:%SZ}",
            "metrics": version.verdict.candidate.overall,
            "model_dir": registry.path(version.number),
        }
        for version in map(registry.version, registry.numbers())
    ]
