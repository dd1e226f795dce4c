"""From a detector's predictions to its scores, objections and sections of the report."""

from collections.abc import Sequence

from coach_pipeline.contract.average_precision import Matches
from coach_pipeline.reporting.summary import Summary
from coach_pipeline.tasks.base import Assessment, Evidence
from coach_pipeline.tasks.detection import report, unrelated_prompts
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.split_results import SplitResults, compare_models
from coach_pipeline.tasks.detection.unrelated_prompts import PromptCheck, UnrelatedScores
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.scores import Scores, Threshold
from coach_pipeline.tasks.thresholds import Calibration
from coach_runtime import files
from coach_runtime.errors import unknown_name
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.detector_graph import DEFAULT_THRESHOLD
from coach_runtime.models.prompts import choose_classes
from coach_runtime.storage import write_text
from coach_runtime.verdicts.operating_point import OperatingPoint

_MASK_PREVIEWS = 6


def assess(
    evidence: Evidence, parts: LabelledParts, point: OperatingPoint, calibration: Calibration | None
) -> Assessment:
    """Assess its boxes and masks. `calibration` is there if this split chose the thresholds."""
    model, split, run_dir = evidence.model, evidence.split, evidence.run_dir
    matches, has_masks = Matches(split, evidence.predictions), model.description.masks
    thresholds = [own_threshold(model, name) for name in split.classes]
    if calibration:
        thresholds = [calibration.thresholds[name] for name in split.classes]
    baselines = {title: Matches(split, theirs) for title, theirs in evidence.baselines.items()}
    prompt_check = _check_prompts(evidence, thresholds) if model.takes_text else None
    results = SplitResults(split, matches, thresholds, baselines, prompt_check)

    summary, on_test, previews = _summarise(evidence, results), None, []
    if evidence.test:
        (on_test,) = compare_models(Matches(*evidence.test), {})
        values = score_detections(*evidence.test).values
        summary.values.update({f"test_{name}": value for name, value in values.items()})
    if run_dir:
        write_text(run_dir / files.SUSPECTS, "\ufeff" + report.suspects_csv(results))
        write_text(run_dir / files.THRESHOLD_CURVES, report.plot_thresholds(results))
        summary.pictures["thresholds"] = run_dir / files.THRESHOLD_CURVES
        previews = sorted((run_dir / files.PREVIEWS).glob("[0-9]*.jpg"))
    ours, *others = results.models
    findings, is_sure = results.findings()
    previews = previews[: _MASK_PREVIEWS * has_masks]
    return Assessment(
        summary,
        Scores.of(summary).model_copy(update={"estimate": ours.ap, "has_masks": has_masks}),
        objections=list(results.objections(evidence.options)),
        leads={other.name: other.lead for other in others if other.lead},
        findings=findings,
        is_sure=is_sure,
        sections=report.sections(results, parts, point, on_test, previews),
        prompt_check=(prompt_check.passed, prompt_check.summary()) if prompt_check else None,
    )


def own_threshold(model: DetectorModel, name: str) -> Threshold:
    prompts = choose_classes(model.description, (name,), None, 1)
    is_trained = prompts.classes[0] in model.description.classes
    reason = "It is the model's own." if is_trained else "The default: it was not trained on this."
    return Threshold(prompts.thresholds[0], reason)


def _check_prompts(evidence: Evidence, thresholds: Sequence[Threshold]) -> PromptCheck:
    """At the lowest threshold that any prompt is given. A run keeps the slow part."""
    model, split = evidence.model, evidence.split
    prompts = unrelated_prompts.choose_unrelated(model, evidence.options.unrelated_prompts, split)
    path = evidence.run_dir and evidence.run_dir / files.UNRELATED
    scores = UnrelatedScores.read_or_none(path) if path else None
    if not scores or scores.prompts != prompts:
        scores = unrelated_prompts.score_unrelated(model, prompts, split)
        if path:
            scores.write(path)
    return PromptCheck(scores, min([DEFAULT_THRESHOLD, *(one.value for one in thresholds)]))


def _summarise(evidence: Evidence, results: SplitResults) -> Summary:
    summary, classes = score_detections(evidence.split, evidence.predictions), results.classes
    rows = zip(summary.tables["per_class"], results.curves, results.thresholds, strict=True)
    for row, curve, threshold in rows:
        row |= {"threshold": threshold.value, **curve.at(threshold.value)}
    summary.tables["comparison"] = [model.row() for model in results.models]
    for name in sorted(evidence.options.goals.keys() - set(classes)):
        summary.warnings.append(f"In `goals`: {unknown_name('class', name, classes)}")
    return summary
