"""Runs and versions, described for `coach runs` and `coach models`."""

from pathlib import Path
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.events import Failed, Started
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.registry.gate import Decision
from coach_pipeline.registry.versions import Registry
from coach_pipeline.tasks.verdicts import rates_in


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
            "metrics": run.metrics(),
            "params": job.params_in_effect,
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
    if run.has(files.GATE):
        decision = Decision.read(run.folder / files.GATE)
        if decision.version is None:
            return "refused", " ".join([*decision.faults, *decision.advice])
        return "promoted", f"It is version {decision.version}."
    if run.has(files.MANIFEST):
        return "scored" if run.has(files.METRICS) else "exported", None
    failure = None
    for event in run.events():
        if isinstance(event, Started | Failed):
            failure = event if isinstance(event, Failed) else None
    if failure and failure.error != "Interrupted":
        return "failed", failure.message
    return "trained" if run.has(files.TRAINING) else "stopped", failure.message if failure else None


def rates_of(folder: Path) -> dict[str, float | None]:
    """Return a version's escapes and false rejects."""
    try:
        return rates_in(Run(folder).metrics())
    except ModelError:
        return rates_in({})


def describe_versions(registry: Registry) -> list[dict[str, Any]]:
    current, switches, versions = registry.current_number(), registry.switches(), []
    for number in registry.numbers():
        record = registry.record(number)
        versions.append(
            {
                "dataset": registry.folder.name,
                "version": number,
                "current": number == current,
                "rolled_back": switches.was_rolled_back(number),
                "forced": bool(record and record.verdict.faults),
                "damaged": record is None,
                "run": record and record.run,
                "created": record and f"{record.created:%Y-%m-%dT%H:%M:%SZ}",
                "metrics": record.verdict.candidate.overall if record else {},
                **rates_of(registry.path(number)),
                "model_dir": registry.path(number),
            }
        )
    return versions
