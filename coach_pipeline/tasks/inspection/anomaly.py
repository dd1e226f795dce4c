"""Anomaly detection: learning from good parts alone."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from coach_pipeline.contract.labels import Sample, SortedSplit
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.inspection.calibration import InspectorEvidence, PartScores, Predictions
from coach_pipeline.tasks.inspection.synthetic_defects import with_defect
from coach_pipeline.tasks.inspection.task import CARDS, InspectionTask, card, thumbnail
from coach_pipeline.tasks.labelled_dataset import GoodParts, splits_of
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.rules.checks import require_to_apply
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_pipeline.tasks.scores import Estimate, auroc, percent, share
from coach_runtime.errors import SettingsError
from coach_runtime.images.drawing import enlarged
from coach_runtime.images.masks import components, decode_mask
from coach_runtime.models.image_model import require_read
from coach_runtime.models.inspectors import AnomalyModel, Inspector
from coach_runtime.verdicts.operating_point import (
    OperatingPoint,
    Prediction,
    decide,
    judge,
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

    def add_details(self, assessment: Assessment, evidence: InspectorEvidence) -> dict[str, Any]:
        splits = {"valid": (evidence.split, evidence.predictions)}
        if evidence.test:
            splits["test"] = evidence.test
        if not any(PartScores.of(*pair).faulty.size for pair in splits.values()):
            assessment.findings.append(
                "Only synthetic defects show that it works at all. Add real faulty parts, in a "
                "folder beside the good ones, to learn how many it passes."
            )
        point = evidence.model.operating_point
        by_pixel: list[dict[str, Value]] = []
        by_kind: list[dict[str, Value]] = []
        ranked: list[_Scored] = []
        for name, (split, predictions) in splits.items():
            if pixels := score_pixels(split, predictions):
                prefix = "test_" if name == "test" else ""
                assessment.summary.values.update({prefix + k: v for k, v in pixels.items()})
                by_pixel.append(
                    {"split": name, "pixel_AUROC": pixels["pixel_auroc"], "PRO": pixels["pro"]}
                )
            parts = self.parts(evidence.model, split, predictions)
            by_kind += _by_kind(name, split, parts, point)
            ranked += [
                _Scored(score_of(one, point), split, sample, one)
                for sample, one in zip(split.samples, parts.predictions, strict=True)
            ]
        ranked.sort(key=lambda one: one.score)
        faulty = [one for one in ranked if one.split.is_faulty(one.sample)]
        good = [one for one in reversed(ranked) if not one.split.is_faulty(one.sample)]
        heat = "Red is where the heat map nears the threshold."
        return {
            "tables": {"Kinds of defect": by_kind, "Heat maps against masks": by_pixel},
            "galleries": {
                "Faulty parts with the lowest scores": (heat, _cards(faulty, point)),
                "Good parts with the highest scores": (heat, _cards(good, point)),
            },
        }


ANOMALY = AnomalyTask()


class _Scored(NamedTuple):
    score: float
    split: SortedSplit
    sample: Sample
    prediction: Prediction


def _cards(parts: Sequence[_Scored], point: OperatingPoint) -> list[dict[str, str]]:
    cards = []
    for score, split, sample, prediction in parts[:CARDS]:
        verdict = decide(prediction, point).verdict
        claim = f"{split.class_of(sample)}: judged {verdict}, score {score:.3f}"
        cards.append(card(judge(prediction, point).draw(thumbnail(sample)), sample, claim))
    return cards


def _by_kind(
    name: str, split: SortedSplit, parts: LabelledParts, point: OperatingPoint
) -> Iterator[dict[str, Value]]:
    """Yield a row for each kind of defect in the split."""
    scores = parts.scores(point)
    is_rejected = parts.verdicts(point).is_rejected
    kinds = np.array([split.class_of(sample) for sample in split.samples])
    for kind in np.unique(kinds[parts.is_faulty]).tolist():
        is_own = kinds == kind
        images = int(is_own.sum())
        yield {
            "split": name,
            "kind": kind,
            "images": images,
            "AUROC": str(auroc(scores[~parts.is_faulty], scores[is_own])),
            "passed": percent(share(int((is_own & ~is_rejected).sum()), images)),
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
