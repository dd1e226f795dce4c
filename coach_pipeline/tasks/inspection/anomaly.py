"""Anomaly detection: learning from good parts alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from coach_pipeline.contract.labels import SortedSplit
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.image_task import JudgedParts
from coach_pipeline.tasks.inspection.calibration import InspectorEvidence, PartScores, Predictions
from coach_pipeline.tasks.inspection.synthetic_defects import with_defect
from coach_pipeline.tasks.inspection.task import Details, InspectionTask
from coach_pipeline.tasks.labelled_dataset import GoodParts, splits_of
from coach_pipeline.tasks.rules.checks import require_to_apply
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_pipeline.tasks.scores import Estimate, auroc
from coach_pipeline.tasks.wrong_verdicts import JudgedSplit
from coach_runtime.errors import SettingsError
from coach_runtime.images.drawing import enlarged
from coach_runtime.images.masks import components, decode_mask
from coach_runtime.models.image_model import require_read
from coach_runtime.models.inspectors import AnomalyModel, Inspector
from coach_runtime.verdicts.operating_point import (
    OperatingPoint,
    score_of,
)

_SYNTHETIC = 20  # Images that get a synthetic defect.
_LEVELS = 10_000
_MAX_FALSE_POSITIVES = 0.3  # PRO is the mean overlap up to this rate, as in MVTec AD.


class AnomalyTask(InspectionTask):
    name = "anomaly"
    dataset_type = GoodParts
    scores_are_distances = True
    advice = "Add good images, or set preset: best for small defects."

    def check_rules(self, data: object, rules: RuleSettings) -> None:
        if rules.ignore or rules.count:
            raise SettingsError(
                "`anomaly` has no classes, so its `rules` take no ignore or count. Remove them."
            )
        rules.require_classes_among([self.name])
        require_to_apply(rules, splits_of(data))

    def predict(self, model: Inspector, split: SortedSplit) -> Predictions:
        """Predict each image. A faulty one that the model has learnt is scored as if new."""
        assert isinstance(model, AnomalyModel)
        predictions = super().predict(model, split)
        for row, sample in enumerate(split.samples):
            held_out = model.without_example(sample.sha256)
            if held_out is not model:
                alone = split.model_copy(update={"samples": [sample]})
                (predictions[row],) = super().predict(held_out, alone)
        if not any(map(split.is_faulty, split.samples)):
            spoilt = (partial(with_defect, sample) for sample in split.samples[:_SYNTHETIC])
            results = map(require_read, model.predict_all(spoilt))
            for prediction, result in zip(predictions, results, strict=False):
                prediction["synthetic_score"] = score_of(result, model.operating_point)
        return predictions

    def estimate(self, split: SortedSplit, predictions: Predictions) -> Estimate:
        parts = PartScores.of(split, predictions)
        return auroc(parts.good, _synthetic(predictions) or parts.faulty)

    def score(self, split: SortedSplit, predictions: Predictions) -> Summary:
        name = "synthetic_auroc" if _synthetic(predictions) else "auroc"
        return Summary({name: self.estimate(split, predictions).value})

    def add_details(
        self, assessment: Assessment, evidence: InspectorEvidence, judged: JudgedParts
    ) -> Details:
        splits = {evidence.name: (evidence.split, evidence.predictions)}
        if evidence.test:
            splits["test"] = evidence.test
        if not any(PartScores.of(*pair).faulty.size for pair in splits.values()):
            assessment.findings.append("Only synthetic defects show that it works at all.")
        by_pixel: list[dict[str, Value]] = []
        for place, (name, (split, predictions)) in enumerate(splits.items()):
            if pixels := score_pixels(split, predictions):
                prefix = "test_" if place else ""
                assessment.summary.values.update({prefix + k: v for k, v in pixels.items()})
                by_pixel.append(
                    {"split": name, "pixel_AUROC": pixels["pixel_auroc"], "PRO": pixels["pro"]}
                )
        by_kind = [row for one in judged.splits for row in _by_kind(one, judged.point)]
        return Details({"Kinds of defect": by_kind, "Heat maps against masks": by_pixel})


ANOMALY = AnomalyTask()


def _by_kind(judged: JudgedSplit, point: OperatingPoint) -> Iterator[dict[str, Value]]:
    """Yield a row for each kind of defect in the split."""
    parts = judged.parts
    scores = parts.scores(point)
    kinds = np.array(list(map(judged.kind_of, parts.samples)))
    for kind in np.unique(kinds[parts.is_faulty]).tolist():
        is_own = kinds == kind
        passed = (is_own & ~judged.verdicts.is_rejected).sum()
        yield {
            "split": judged.name,
            "kind": kind,
            "passed": f"{passed:,} of {is_own.sum():,}",
            "auroc": str(auroc(scores[~parts.is_faulty], scores[is_own])),
        }


def _synthetic(predictions: Predictions) -> list[float]:
    return [one["synthetic_score"] for one in predictions if "synthetic_score" in one]


def score_pixels(split: SortedSplit, predictions: Predictions) -> dict[str, Value]:
    """Return the heat maps' pixel AUROC and per-region overlap (PRO), if there are masks."""
    if not split.has_masks:
        return {}
    sound, faulty, regions = np.zeros((3, _LEVELS + 1))
    for sample, prediction in zip(split.samples, predictions, strict=True):
        rle = sample.annotations[0].mask
        if not rle and split.is_faulty(sample):
            continue
        heat = enlarged(prediction["patch_map"], (sample.width, sample.height))
        levels = (_LEVELS * (1 - heat.clip(0, 1))).astype(np.int16)  # The hottest first.
        mask = decode_mask(rle) if rle else np.zeros(levels.shape, np.bool_)
        sound += np.bincount(levels[~mask], minlength=len(sound))
        for one in components(mask):
            inside = levels[one.top : one.box[3], one.left : one.box[2]][one.mask]
            counts = np.bincount(inside, minlength=len(sound))
            faulty += counts
            regions += counts / len(inside)
    if not sound.any():
        return {}
    false, true, overlap = (np.append(0, c.cumsum() / c.sum()) for c in (sound, faulty, regions))
    rates = np.linspace(0, _MAX_FALSE_POSITIVES, 1000)
    return {
        "pixel_auroc": float(np.trapezoid(true, false)),
        "pro": float(np.interp(rates, false, overlap).mean()),
    }
