"""Turns the library's results into the metadata and check results that Dagster's UI shows."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import dagster as dg

from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.home.history import rates_of
from coach_pipeline.home.registry import Registry
from coach_pipeline.reporting.page import as_data_uri, data_uri
from coach_pipeline.reporting.summary import Summary, Value, heading, show
from coach_pipeline.stages.evaluation import Evaluation
from coach_pipeline.stages.promotion import Promotion
from coach_pipeline.training.run_folder import Run
from coach_runtime import files

REPORTS = "/coach/reports"
SHIFT_REPORTS = "/coach/shift-reports"
_DIGITS = 4
_SCORES_DIFFER = (
    "These are PyTorch's, and serve only to choose the epoch. To be quick, it may use int8 or bf16 "
    "features, part of the validation split, or only confident detections. `evaluation` scores "
    "the exported model on all of it, and its figures are the ones to trust."
)
_MAX_ROWS = 100
_REST = "labels_are_sound"
# Each check's description, and the codes that fail it.
DATASET_CHECKS = {
    "images_open": (
        "Every labelled image is there, decodes, and has the size that it was labelled at.",
        "missing-image corrupt-image size-mismatch image-outside-dataset ambiguous-image "
        "unlisted-images unreadable-folder unread-images further-pages bit-depth dark-images "
        "clipped-images",
    ),
    _REST: ("The label files can be read, and their boxes and masks make sense.", ""),
    "splits_are_apart": (
        "There is a validation split, and nothing in it is also trained on.",
        "missing-split split-made unlabelled-test image-in-two-splits example-in-two-splits "
        "near-duplicates leaks-dropped image-in-two-classes correction-held-out",
    ),
    "classes_can_be_learnt": (
        "Each class has enough examples, large enough to be seen.",
        "no-objects class-without-objects few-examples small-objects similar-classes "
        "duplicate-class unknown-class dense-objects too-few-classes too-few-images "
        "imbalanced-classes no-good-class changed-class-ids",
    ),
}
_CHECK_OF = {code: name for name, (_, codes) in DATASET_CHECKS.items() for code in codes.split()}


def observe(context: dg.AssetExecutionContext, metadata: Mapping[str, Any]) -> None:
    key = context.asset_key
    context.log_event(dg.AssetObservation(key, partition=context.partition_key, metadata=metadata))


def rounded(values: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: float(f"{value:.{_DIGITS}g}") if isinstance(value, float) else value
        for name, value in values.items()
    }


def report_link(name: str, which: str | int) -> dg.UrlMetadataValue:
    """Link to a run's or a version's report, with no host, so that it works through a tunnel."""
    return dg.MetadataValue.url(f"{REPORTS}/{quote(name, safe='')}/{which}")


def present(context: dg.AssetExecutionContext, summary: Summary) -> dict[str, Any]:
    """Log the summary's warnings, and return the rest as metadata."""
    for warning in summary.warnings:
        context.log.warning(warning)
    return summary_metadata(summary)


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
        "artifacts": artifacts_table(run, record.artifacts),
    }


def evaluation_metadata(name: str, result: Evaluation, live: int | None) -> dict[str, Any]:
    """Describe an evaluation as its report does, in words that stay true after the promotion."""
    run = result.run_dir.name
    conclusion = result.conclusion
    outcome = "It passes the gate, and `promoted_model` says which version is live."
    if result.reasons:
        stays = f" Version {live} was live at the time." if live else ""
        outcome = f"The gate refuses it, so it does not go live.{stays}"
    rates = {row.title.lower(): conclusion.describe_rate(row) for row in conclusion.rates}
    return {
        "verdict": conclusion.outcome,
        **{title.replace(" ", "_"): words for title, words in rates.items()},
        **({"next_step": conclusion.next_step} if conclusion.next_step else {}),
        "open_report": report_link(name, run),
        "model": f"These are the scores of run {run} of {name}. {outcome}",
        "report": result.report,
    }


def promotion_metadata(promotion: Promotion, registry: Registry) -> dict[str, Any]:
    """Give the outcome and its reason first, and then the live version."""
    shown: dict[str, Any] = {"decision": promotion.message}
    if not promotion.promoted:
        shown["open_refused_report"] = report_link(promotion.name, promotion.run_dir.name)
    if live := promotion.version or promotion.previous:
        shown |= version_metadata(registry, live)
    return shown | {"scores": table(promotion.decision.table()), "report": promotion.report}


def version_metadata(registry: Registry, number: int) -> dict[str, Any]:
    record = registry.record(number)
    scores = record.verdict.candidate.overall if record else {}
    origin = f" It is from run {record.run}." if record else ""
    measured = {name: score for name, score in scores.items() if score is not None}
    return {
        "model": f"Version {number} is live.{origin}",
        "open_report": report_link(registry.folder.name, number),
        "version": number,
        **{name: show(rate, name) for name, rate in rates_of(registry.path(number)).items()},
        **rounded(measured),
        "model_dir": registry.current,
    }


def dataset_check_results(problems: Problems | None) -> Iterator[dg.AssetCheckResult]:
    """Sort the problems into checks. None is for a dataset that does not list its problems."""
    for name in DATASET_CHECKS:
        found = [p for p in problems or () if _CHECK_OF.get(p.code, _REST) == name]
        if found:
            rows: list[dict[str, Value]] = [
                {"severity": p.severity, "problem": p.message, "file": p.file}
                for p in found[:_MAX_ROWS]
            ]
            yield dg.AssetCheckResult(
                check_name=name,
                passed=False,
                severity=dg.AssetCheckSeverity["ERROR" if found[0].severity == "error" else "WARN"],
                metadata={"count": len(found), "problems": table(rows)},
            )
        elif problems is None:
            note = "This model's dataset checks itself, as it is read."
            yield dg.AssetCheckResult(check_name=name, passed=True, description=note)
        elif not problems.errors:  # After an error, the other checks have not seen everything.
            yield dg.AssetCheckResult(check_name=name, passed=True)


def prompt_check_result(check: tuple[bool, Summary] | None) -> dg.AssetCheckResult:
    if check is None:
        return dg.AssetCheckResult(passed=True, description="This model takes no prompts.")
    passed, summary = check
    return dg.AssetCheckResult(
        passed=passed, severity=dg.AssetCheckSeverity.WARN, metadata=summary_metadata(summary)
    )


def svg_metadata(svg: str, title: str) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![{title}]({as_data_uri(svg.encode(), 'image/svg+xml')})")


def table(rows: list[dict[str, Value]]) -> dg.TableMetadataValue:
    """Return a table that is not Markdown, so that a class's name is only ever text."""
    records = [
        dg.TableRecord({heading(n): show(value, n) for n, value in row.items()}) for row in rows
    ]
    return dg.MetadataValue.table(
        records, dg.TableSchema([dg.TableColumn(heading(name)) for name in rows[0]])
    )


def summary_metadata(summary: Summary) -> dict[str, Any]:
    pictures = {name: _picture(path) for name, path in summary.pictures.items()}
    values = {
        name: show(None, name) if value is None else value for name, value in summary.values.items()
    }
    tables = {name: table(rows) for name, rows in summary.tables.items() if rows}
    return {**rounded(values), **tables, **pictures}


def artifacts_table(run: Run, hashes: dict[str, str]) -> dg.TableMetadataValue:
    return table(
        [
            {"file": name, "megabytes": (run.folder / name).stat().st_size / 1e6, "sha256": sha256}
            for name, sha256 in hashes.items()
        ]
    )


def _picture(path: Path) -> dg.MarkdownMetadataValue:
    return dg.MetadataValue.md(f"![{path.stem}]({data_uri(path)})")
