"""Anomaly detection, as the pipeline sees it."""

from functools import partial
from typing import Any

import numpy as np

from coach_pipeline.contract.labels import SortedSplit
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.anomaly.pixels import score_pixels
from coach_pipeline.tasks.anomaly.synthetic import with_defect
from coach_pipeline.tasks.base import Assessment, Evidence
from coach_pipeline.tasks.inspection.dataset import GoodParts
from coach_pipeline.tasks.inspection.parts import Parts, Predictions
from coach_pipeline.tasks.inspection.task import InspectionTask
from coach_pipeline.tasks.intervals import auroc, percent, share
from coach_pipeline.tasks.options import RuleSettings
from coach_pipeline.tasks.scores import Estimate
from coach_runtime.errors import SettingsError
from coach_runtime.models.image_model import require_read
from coach_runtime.models.inspectors import Inspector
from coach_runtime.verdicts.operating_point import AnomalyPrediction, score_of

_SYNTHETIC = 20  # Images that get a synthetic defect.


class AnomalyTask(InspectionTask):
    name = "anomaly"
    dataset_type = GoodParts
    scores_are_distances = True
    advice = "Add good images, or raise image_size for small defects."

    def check_rules(self, data: object, rules: RuleSettings) -> None:
        if rules.ignore or rules.count:
            raise SettingsError(
                "`anomaly` has no classes, so its `rules` take no ignore or count. Remove them."
            )

    def predict(self, model: Inspector, split: SortedSplit) -> Predictions:
        predictions = super().predict(model, split)
        if not any(map(split.is_faulty, split.samples)):
            spoilt = (partial(with_defect, sample) for sample in split.samples[:_SYNTHETIC])
            for prediction, result in zip(
                predictions, map(require_read, model.predict_all(spoilt)), strict=False
            ):
                prediction["synthetic_score"] = score_of(result, model.operating_point)
        return predictions

    def estimate(self, split: SortedSplit, predictions: Predictions) -> Estimate:
        parts = Parts.of(split, predictions)
        return auroc(parts.good, _synthetic(predictions) or parts.faulty)

    def score(self, split: SortedSplit, predictions: Predictions) -> Summary:
        name = "synthetic_auroc" if _synthetic(predictions) else "auroc"
        return Summary({name: self.estimate(split, predictions).value})

    def restore(self, stored: dict[str, Any], size_wh: tuple[int, int]) -> AnomalyPrediction:
        patch_map = np.array(stored["patch_map"], np.float32)
        return AnomalyPrediction(stored["score"], patch_map, size_wh)

    def add_details(self, assessment: Assessment, evidence: Evidence) -> dict[str, Any]:
        values, own = assessment.summary.values, (evidence.split, evidence.predictions)
        if not Parts.of(*own).faulty.size and not (
            evidence.test and Parts.of(*evidence.test).faulty.size
        ):
            assessment.findings.append(
                "Only synthetic defects show that it works at all. Add real faulty parts, in a "
                "folder beside the good ones, to learn how many it passes."
            )
        by_pixel, by_kind = list[dict[str, Value]](), list[dict[str, Value]]()
        for name, pair in (("valid", own), ("test", evidence.test)):
            if pair and (pixels := score_pixels(*pair)):
                values.update({"test_" * (name == "test") + k: v for k, v in pixels.items()})
                by_pixel.append(
                    {"split": name, "pixel_AUROC": pixels["pixel_auroc"], "PRO": pixels["pro"]}
                )
            by_kind += self._by_kind(name, evidence.model, *pair) if pair else []
        worst = self.worst_cards(evidence)
        heat = "Red is where the heat map nears the threshold."
        galleries = {
            "Faulty parts with the lowest scores": (heat, worst["faulty"]),
            "Good parts with the highest scores": (heat, worst["good"]),
        }
        return {
            "tables": {"Kinds of defect": by_kind, "Heat maps against masks": by_pixel},
            "galleries": galleries,
        }

    def _by_kind(
        self, name: str, model: Inspector, split: SortedSplit, predictions: Predictions
    ) -> list[dict[str, Value]]:
        parts, point = self.parts(model, split, predictions), model.operating_point
        scores, is_rejected = parts.scores(point), parts.verdicts(point).is_rejected
        kinds = np.array([split.class_of(sample) for sample in split.samples])
        rows: list[dict[str, Value]] = []
        for kind in np.unique(kinds[parts.is_faulty]).tolist():
            is_own = kinds == kind
            images, passed = int(is_own.sum()), int((is_own & ~is_rejected).sum())
            rows.append(
                {
                    "split": name,
                    "kind": kind,
                    "images": images,
                    "AUROC": str(auroc(scores[~parts.is_faulty], scores[is_own])),
                    "passed": percent(share(passed, images)),
                }
            )
        return rows


def _synthetic(predictions: Predictions) -> list[float]:
    return [one["synthetic_score"] for one in predictions if "synthetic_score" in one]


ANOMALY = AnomalyTask()
