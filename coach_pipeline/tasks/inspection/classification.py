"""Classification: one class for each image."""

from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from coach_pipeline.contract.labels import SortedSplit
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.inspection.calibration import (
    InspectorEvidence,
    PartScores,
    Predictions,
    cross_validated,
)
from coach_pipeline.tasks.inspection.task import CARDS, InspectionTask, card, thumbnail
from coach_pipeline.tasks.labelled_dataset import ClassFolders
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_pipeline.tasks.scores import Estimate, Objection, auroc
from coach_runtime.errors import SettingsError
from coach_runtime.verdicts.operating_point import judge
from coach_runtime.verdicts.results import ClassVerdict

_SURE = 0.7  # A wrong class with this probability is more likely a mistake in the labels.
_MIN_IMAGES = 5
_MATRIX_CLASSES, _BINS = 20, 5


class ClassificationTask(InspectionTask):
    name = "classification"
    dataset_type = ClassFolders
    advice = "Check the folders for mistakes, add images, or raise image_size for small defects."

    def check_rules(self, data: object, rules: RuleSettings) -> None:
        raise SettingsError(
            "`classifier` judges whole images, so it takes no `rules`. Remove them, and list the "
            "classes that do not count in `good_classes`."
        )

    def estimate(self, split: SortedSplit, predictions: Predictions) -> Estimate:
        """Return the AUROC of faulty against good, or else the mean of each class's own."""
        of_parts = PartScores.of(split, predictions).auroc
        if of_parts.value is not None:
            return of_parts
        each = [_against_the_rest(split, predictions, name).value for name in split.classes]
        known = [value for value in each if value is not None]
        return Estimate(fmean(known) if known else None)

    def score(self, split: SortedSplit, predictions: Predictions) -> Summary:
        truth = [split.class_of(sample) for sample in split.samples]
        guesses = [max(p["probabilities"], key=p["probabilities"].get) for p in predictions]
        is_right = np.equal(truth, guesses)
        confidence = np.array([max(one["probabilities"].values()) for one in predictions])
        bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
        rows: list[dict[str, Value]] = []
        for name in split.classes:
            is_own = np.equal(truth, name)
            area = _against_the_rest(split, predictions, name).value
            recall = float(is_right[is_own].mean()) if is_own.any() else None
            rows.append(
                {"class": name, "images": int(is_own.sum()), "auroc": area, "recall": recall}
            )
        values: dict[str, Value] = {
            "auroc": self.estimate(split, predictions).value,
            "accuracy": float(is_right.mean()),
            "calibration_error": float(
                abs(np.bincount(bins, is_right - confidence)).sum() / len(bins)
            ),
        }
        return Summary(values, {"per_class": rows})

    def add_details(self, assessment: Assessment, evidence: InspectorEvidence) -> dict[str, Any]:
        split = evidence.split
        parts = self.parts(evidence.model, split, evidence.predictions)
        results = []
        for sample, prediction in zip(split.samples, parts.predictions, strict=True):
            result = judge(prediction, evidence.model.operating_point)
            assert isinstance(result, ClassVerdict)
            assert result.label
            results.append((sample, split.class_of(sample), result, result.label))
        pairs = Counter((name, label) for _, name, _, label in results)
        images = Counter(name for _, name, _, _ in results)
        assessment.objections += [
            Objection(
                f"It never finds {name}: none of {count} images.", self.advice, "missed_class"
            )
            for name, count in images.items()
            if count >= _MIN_IMAGES and not pairs[name, name]
        ]
        if not split.good:
            assessment.findings[0] = "No class is of good parts, so every verdict is nok."
        worst = sorted(results, key=lambda row: row[2].probabilities.get(row[1], 0))[:CARDS]
        cards = [
            card(
                result.draw(thumbnail(sample)),
                sample,
                f"{name}: judged {label} ({result.probabilities.get(label, result.score):.2f})",
            )
            for sample, name, result, label in worst
        ]
        galleries = {"The worst images": ("Red is where it looked for a defect.", cards)}
        if evidence.run_dir:
            note = "Training images, each judged by a model that had not seen it."
            galleries["Likely label mistakes"] = note, _likely_mistakes(evidence)
        tables = {"Classes": assessment.summary.tables["per_class"]}
        return {"tables": tables, "galleries": galleries, "matrix": _matrix(pairs, images)}


def _likely_mistakes(evidence: InspectorEvidence) -> list[dict[str, str]]:
    """Return cards of the images that cross-validation is surest belong to another class."""
    split = evidence.split
    found = []
    for sample, one in cross_validated(evidence.run_dir):
        label = int(np.argmax(one.probabilities))
        if label != sample.annotations[0].label and one.probabilities[label] >= _SURE:
            found.append((one.probabilities[label], split.classes[label], sample))
    found.sort(key=lambda row: -row[0])
    return [
        card(
            thumbnail(sample),
            sample,
            f"In {split.class_of(sample)}, but looks like {other} ({probability:.2f})",
        )
        for probability, other, sample in found[:CARDS]
    ]


def _against_the_rest(split: SortedSplit, predictions: Predictions, name: str) -> Estimate:
    scores = np.array([one["probabilities"].get(name, 0) for one in predictions])
    is_own = np.array([split.class_of(sample) == name for sample in split.samples])
    return auroc(scores[~is_own], scores[is_own])


def _matrix(pairs: Counter[tuple[str, str]], images: Counter[str]) -> dict[str, Any]:
    """Return the confusion matrix of the commonest classes. The rest share a row and a column."""
    every = sorted(
        {name for pair in pairs for name in pair}, key=lambda name: (-images[name], name)
    )
    place = {name: min(rank, _MATRIX_CLASSES) for rank, name in enumerate(every)}
    names = every[:_MATRIX_CLASSES] + ["(others)"] * (len(every) > _MATRIX_CLASSES)
    cells = np.zeros((len(names),) * 2, int)
    for (own, judged), count in pairs.items():
        cells[place[own], place[judged]] += count
    return {"names": names, "cells": cells.tolist()}


CLASSIFICATION = ClassificationTask()
