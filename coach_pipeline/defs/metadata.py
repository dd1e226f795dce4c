"""Turns the library's results into what Dagster's UI shows."""

from pathlib import Path
from typing import Any

import dagster as dg

from coach_pipeline.contract import files
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.execution.run_folder import Run
from coach_pipeline.pipeline.promotion import Promotion
from coach_pipeline.registry.versions import Registry
from coach_pipeline.reporting.page import as_data_uri, data_uri
from coach_pipeline.reporting.summary import Summary, Value, show


def present(context: dg.AssetExecutionContext, summary: Summary) -> dict[str, Any]:
    """Log the summary's warnings, and return the rest as metadata."""
    for warning in summary.warnings:
        context.log.warning(warning)
    return _shown(summary)


def _shown(summary: Summary) -> dict[str, Any]:
    pictures = {name: _picture(path) for name, path in summary.pictures.items()}
    values = {
        name: show(None) if value is None else value for name, value in summary.values.items()
    }
    tables = {name: table(rows) for name, rows in summary.tables.items() if rows}
    return {**values, **tables, **pictures}


def training_metadata(run: Run) -> dict[str, Any]:
    record = run.record()
    job = record.job
    return {
        **({"loss_curve": _picture(run.folder / files.CURVES)} if run.has(files.CURVES) else {}),
        **record.results,
        "seconds": record.seconds,
        "model": job.recipe,
        "params": dg.MetadataValue.json(job.params),
        "runner": job.runner,
        "dataset_fingerprint": job.dataset_fingerprint,
        "image_digest": job.image_digest,
        "device": job.device,
        "device_reason": job.device_reason,
        "run_dir": run.folder,
        "artifacts": _artifacts(run, record.artifacts),
    }


def model_metadata(run: Run, manifest: Manifest) -> dict[str, Any]:
    return {"model_dir": run.folder, "artifacts": _artifacts(run, manifest.hashes)}


def promotion_metadata(promotion: Promotion) -> dict[str, Any]:
    scores = table(promotion.decision.table())
    return {"decision": promotion.message, "scores": scores, "report": promotion.report}


def version_metadata(registry: Registry, number: int) -> dict[str, Any]:
    scores = record.verdict.candidate.overall if (record := registry.record(number)) else {}
    measured = {name: score for name, score in scores.items() if score is not None}
    return {"version": number, **measured, "model_dir": registry.current}


def prompt_check_result(check: tuple[bool, Summary] | None) -> dg.AssetCheckResult:
    if check is None:
        return dg.AssetCheckResult(passed=True, description="This model takes no prompts.")
    passed, summary = check
    return dg.AssetCheckResult(
        passed=passed, severity=dg.AssetCheckSeverity.WARN, metadata=_shown(summary)
    )


def _artifacts(run: Run, hashes: dict[str, str]) -> dg.TableMetadataValue:
    return table(
        [
            {"file": name, "megabytes": (run.folder / name).stat().st_size / 1e6, "sha256": sha256}
            for name, sha256 in hashes.items()
        ]
    )


def svg_metadata(svg: str, title: str) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![{title}]({as_data_uri(svg.encode(), 'image/svg+xml')})")


def _picture(path: Path) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![{path.stem}]({data_uri(path)})")


def table(rows: list[dict[str, Value]]) -> dg.TableMetadataValue:
    """Not Markdown, so that a class's name is only ever text."""
    records = [dg.TableRecord({name: show(value) for name, value in row.items()}) for row in rows]
    return dg.MetadataValue.table(
        records, dg.TableSchema([dg.TableColumn(name) for name in rows[0]])
    )
