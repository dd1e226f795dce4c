"""Turns the library's results into what Dagster's UI shows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dagster as dg

from coach_pipeline.home.history import rates_of
from coach_pipeline.home.registry import Registry
from coach_pipeline.reporting.page import as_data_uri, data_uri
from coach_pipeline.reporting.summary import Summary, Value, heading, show
from coach_pipeline.stages.evaluation import Evaluation
from coach_pipeline.stages.promotion import Promotion
from coach_pipeline.training.run_folder import Run
from coach_runtime import files
from coach_runtime.models.manifest import Manifest

REPORTS = "/coach/reports"
_DIGITS = 4
_SCORES_DIFFER = (
    "These are PyTorch's, and serve only to choose the epoch. To be quick, it may use int8 or bf16 "
    "features, part of the validation split, or only confident detections. `evaluation` scores "
    "the exported model on all of it, and its figures are the ones to trust."
)


def rounded(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value
        for name, value in values.items()
    }


def report_link(name: str, which: str | int) -> dg.UrlMetadataValue:
    """To a run's or a version's. It has no host, so it works through a tunnel or a proxy."""
    return dg.MetadataValue.url(f"{REPORTS}/{quote(name, safe='')}/{which}")


def present(context: dg.AssetExecutionContext, summary: Summary) -> dict[str, Any]:
    """Log the summary's warnings, and return the rest as metadata."""
    for warning in summary.warnings:
        context.log.warning(warning)
    return _shown(summary)


def _shown(summary: Summary) -> dict[str, Any]:
    pictures = {name: _picture(path) for name, path in summary.pictures.items()}
    values = {
        name: show(None, name) if value is None else value for name, value in summary.values.items()
    }
    tables = {name: table(rows) for name, rows in summary.tables.items() if rows}
    return {**rounded(values), **tables, **pictures}


def training_metadata(run: Run) -> dict[str, Any]:
    record = run.record()
    job = record.job
    return {
        **({"loss_curve": _picture(run.folder / files.CURVES)} if run.has(files.CURVES) else {}),
        **rounded(record.results | {"seconds": record.seconds}),
        **({"about_these_scores": _SCORES_DIFFER} if "best_epoch" in record.results else {}),
        "model": job.recipe,
        "params": dg.MetadataValue.json(job.params_in_effect),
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


def evaluation_metadata(name: str, result: Evaluation, live: int | None) -> dict[str, Any]:
    """It is written before the promotion, and stays true after it."""
    run, stays = result.run_dir.name, f" Version {live} was live at the time." * bool(live)
    outcome = "It passes the gate, and `promoted_model` says which version is live."
    if result.reasons:
        outcome = f"The gate refuses it, so it does not go live.{stays} {' '.join(result.reasons)}"
    return {
        "model": f"These are the scores of run {run}. {outcome}",
        "open_report": report_link(name, run),
        "report": result.report,
    }


def promotion_metadata(promotion: Promotion) -> dict[str, Any]:
    shown = {"decision": promotion.message, "scores": table(promotion.decision.table())}
    if promotion.promoted:
        return shown | {"report": promotion.report}
    link = report_link(promotion.name, promotion.run_dir.name)
    return shown | {"open_refused_report": link, "report": promotion.report}


def version_metadata(registry: Registry, number: int) -> dict[str, Any]:
    scores = record.verdict.candidate.overall if (record := registry.record(number)) else {}
    measured = {name: score for name, score in scores.items() if score is not None}
    return {
        "model": f"Version {number} is live."
        + (f" It is from run {record.run}." if record else ""),
        "open_report": report_link(registry.folder.name, number),
        "version": number,
        **{name: show(rate, name) for name, rate in rates_of(registry.path(number)).items()},
        **rounded(measured),
        "model_dir": registry.current,
    }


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
    records = [
        dg.TableRecord({heading(n): show(value, n) for n, value in row.items()}) for row in rows
    ]
    return dg.MetadataValue.table(
        records, dg.TableSchema([dg.TableColumn(heading(name)) for name in rows[0]])
    )
