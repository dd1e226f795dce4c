"""Anomaly detection, as the pipeline sees it."""

from functools import partial
from typing import Any

import numpy as np

from coach_pipeline.contract.errors import SettingsError
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.runtime.inspectors import Inspector
from coach_pipeline.tasks.anomaly import thresholds
from coach_pipeline.tasks.anomaly.pixels import score_pixels
from coach_pipeline.tasks.anomaly.synthetic import with_defect
from coach_pipeline.tasks.base import Assessment, Evidence
from coach_pipeline.tasks.inspection import report
from coach_pipeline.tasks.inspection.dataset import GoodParts
from coach_pipeline.tasks.inspection.parts import Parts, Predictions
from coach_pipeline.tasks.inspection.task import InspectionTask
from coach_pipeline.tasks.intervals import auroc, percent, share
from coach_pipeline.tasks.options import EvaluationOptions, Goal, RuleSettings
from coach_pipeline.tasks.scores import Estimate, Threshold
from coach_pipeline.vision.inspections import AnomalyResult
from coach_pipeline.vision.labels import Sample, SortedSplit
from coach_pipeline.vision.rules import Rules

_SYNTHETIC = 20  # Images that get a synthetic defect.


class AnomalyTask(InspectionTask):
    name = "anomaly"
    dataset_type = GoodParts
    advice = "Add good images, take faulty ones out of them, or raise image_size for small defects."

    def check_rules(self, data: object, rules: RuleSettings) -> None:
        if rules.ignore or rules.count:
            raise SettingsError(
                "`anomaly` has no classes, so its `rules` take no ignore or count. Remove them."
            )

    def predict(self, model: Inspector[Any], split: SortedSplit) -> Predictions:
        predictions = super().predict(model, split)
        if not any(map(split.is_faulty, split.samples)):
            spoilt = (partial(with_defect, sample) for sample in split.samples[:_SYNTHETIC])
            for prediction, result in zip(predictions, model._stream(spoilt), strict=False):
                prediction["synthetic_score"] = result.score
        return predictions

    def estimate(self, split: SortedSplit, predictions: Predictions) -> Estimate:
        parts = Parts.of(split, predictions)
        return auroc(parts.good, _synthetic(predictions) or parts.faulty)

    def score(self, split: SortedSplit, predictions: Predictions) -> Summary:
        name = "synthetic_auroc" if _synthetic(predictions) else "auroc"
        return Summary({name: self.estimate(split, predictions).value})

    def threshold(
        self, split: SortedSplit, predictions: Predictions, options: EvaluationOptions
    ) -> Threshold:
        return thresholds.choose(Parts.of(split, predictions), _rate(options))[0]

    def restore(
        self, prediction: dict[str, Any], sample: Sample, threshold: float, rules: Rules
    ) -> AnomalyResult:
        patch_map = np.array(prediction["patch_map"], np.float32)
        return AnomalyResult(
            prediction["score"], threshold, (sample.width, sample.height), patch_map, rules
        )

    def add_details(
        self, assessment: Assessment, evidence: Evidence, threshold: Threshold
    ) -> dict[str, Any]:
        values, own = assessment.summary.values, (evidence.split, evidence.predictions)
        if synthetic := _synthetic(evidence.predictions):
            caught = share(sum(score >= threshold.value for score in synthetic), len(synthetic))
            assessment.findings.append(
                f"There are no faulty parts to validate on, so it is judged on {len(synthetic)} "
                f"synthetic defects, and rejects {percent(caught)} of those. "
                "Real ones may be harder."
            )
        if evidence.run_dir:
            _add_expected_rate(assessment, evidence, threshold)
        by_pixel, by_kind = list[dict[str, Value]](), list[dict[str, Value]]()
        for name, pair in (("valid", own), ("test", evidence.test)):
            if pair and (pixels := score_pixels(*pair)):
                values.update({"test_" * (name == "test") + k: v for k, v in pixels.items()})
                by_pixel.append(
                    {"split": name, "pixel_AUROC": pixels["pixel_auroc"], "PRO": pixels["pro"]}
                )
            by_kind += _by_kind(name, *pair, threshold.value) if pair else []
        worst = self.worst_cards(evidence, threshold.value)
        suspects = [
            report.card(report.thumbnail(sample), sample, f"Score {found['score']:.3f}")
            for sample, _, found in report.training_suspects(evidence)
            if found["score"] >= threshold.value
        ]
        heat = "Red is where the heat map nears the threshold."
        galleries = {
            "Faulty parts with the lowest scores": (heat, worst["faulty"]),
            "Good parts with the highest scores": (heat, worst["good"]),
        }
        if evidence.run_dir:
            galleries["Training images that look faulty"] = (
                "Each would be rejected if it had not been trained on. Take out any that is "
                "faulty, or the model will pass its like.",
                suspects,
            )
        return {
            "tables": {"Kinds of defect": by_kind, "Heat maps against masks": by_pixel},
            "galleries": galleries,
        }


def _add_expected_rate(assessment: Assessment, evidence: Evidence, threshold: Threshold) -> None:
    """Unless a goal for parts has moved the threshold, which the rate then says nothing of."""
    parts = Parts.of(evidence.split, evidence.predictions)
    chosen, expected = thresholds.choose(parts, _rate(evidence.options))
    if chosen == threshold:
        assessment.summary.values.update(
            expected_false_rejects_low=expected.low, expected_false_rejects_high=expected.high
        )
        # The parts that set the threshold flatter it, so their own rate must not stand alone.
        assessment.findings[0] += f" Expect it to reject {percent(expected)} of new good parts."


def _rate(options: EvaluationOptions) -> float:
    goal = Goal.parse(options.goal).false_rejects
    return options.false_reject_rate if goal is None else max(goal, 1e-6)


def _synthetic(predictions: Predictions) -> list[float]:
    return [one["synthetic_score"] for one in predictions if "synthetic_score" in one]


def _by_kind(
    name: str, split: SortedSplit, predictions: Predictions, threshold: float
) -> list[dict[str, Value]]:
    good, scores = Parts.of(split, predictions).good, dict[str, list[float]]()
    for sample, prediction in zip(split.samples, predictions, strict=True):
        if split.is_faulty(sample):
            scores.setdefault(split.class_of(sample), []).append(prediction["score"])
    kinds = {kind: Parts(good, np.array(of_kind)) for kind, of_kind in sorted(scores.items())}
    return [
        {
            "split": name,
            "kind": kind,
            "images": len(parts.faulty),
            "AUROC": str(parts.auroc),
            "passed": percent(parts.escapes(threshold)),
        }
        for kind, parts in kinds.items()
    ]


ANOMALY = AnomalyTask()
