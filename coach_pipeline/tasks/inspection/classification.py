"""Classification: one class for each image."""

from collections import Counter
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from coach_pipeline.contract.labels import SortedSplit
from coach_pipeline.reporting.galleries import ShownPart, draw_cards
from coach_pipeline.reporting.page import Gallery
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.base import Assessment
from coach_pipeline.tasks.image_task import JudgedParts
from coach_pipeline.tasks.inspection.calibration import (
    InspectorEvidence,
    PartScores,
    Predictions,
    cross_validated,
)
from coach_pipeline.tasks.inspection.task import Details, InspectionTask
from coach_pipeline.tasks.labelled_dataset import ClassFolders
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_pipeline.tasks.scores import Estimate, Objection, auroc
from coach_pipeline.tasks.wrong_verdicts import JudgedSplit
from coach_runtime.errors import SettingsError
from coach_runtime.verdicts.operating_point import OperatingPoint, decide

_SURE = 0.7  # A wrong class with this probability is more likely a mistake in the labels.
_MIN_IMAGES = 5
_MATRIX_CLASSES, _BINS = 20, 5
_ERROR = "(error)"

Confusion = Counter[tuple[str, str]]  # By a part's class and its verdict's label.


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
        rows: list[dict[str, Value]] = [
            {
                "class": name,
                "images": truth.count(name),
                "auroc": _against_the_rest(split, predictions, name).value,
            }
            for name in split.classes
        ]
        values: dict[str, Value] = {
            "auroc": self.estimate(split, predictions).value,
            "calibration_error": float(
                abs(np.bincount(bins, is_right - confidence)).sum() / len(bins)
            ),
        }
        return Summary(values, {"per_class": rows})

    def add_details(
        self, assessment: Assessment, evidence: InspectorEvidence, judged: JudgedParts
    ) -> Details:
        """Add accuracy and recall, from the verdicts that give the rates and the matrices too."""
        details = Details({})
        confusions = [_confusion(one, judged.point) for one in judged.splits]
        for one, pairs, prefix in zip(judged.splits, confusions, ("", "test_"), strict=False):
            right = sum(count for (name, label), count in pairs.items() if name == label)
            assessment.summary.values[f"{prefix}accuracy"] = right / pairs.total()
            details.matrices[f"Confusion matrix of {one.name}"] = _matrix(pairs)
        pairs = confusions[0]
        images = _images_by_class(pairs)
        for row in assessment.summary.tables["per_class"]:
            name = str(row["class"])
            row["images"] = images[name]
            row["recall"] = pairs[name, name] / images[name] if images[name] else None
        assessment.objections += [
            Objection(
                f"It never finds {name}: none of {count} images.", self.advice, "missed_class"
            )
            for name, count in images.items()
            if count >= _MIN_IMAGES and not pairs[name, name]
        ]
        if not evidence.split.good:
            assessment.findings.append("No class is of good parts, so every verdict is `nok`.")
        details.tables[f"Classes in {evidence.name}"] = assessment.summary.tables["per_class"]
        details.galleries += [_wrong_classes(judged), _likely_mistakes(evidence)]
        return details


def _labels(judged: JudgedSplit, point: OperatingPoint) -> list[str]:
    """Return the label of each part's verdict."""
    results = (decide(prediction, point) for prediction in judged.parts.predictions)
    return [result.label or _ERROR for result in results]


def _confusion(judged: JudgedSplit, point: OperatingPoint) -> Confusion:
    classes = map(judged.kind_of, judged.parts.samples)
    return Counter(zip(classes, _labels(judged, point), strict=True))


def _images_by_class(pairs: Confusion) -> Counter[str]:
    return Counter(name for name, _ in pairs.elements())


def _wrong_classes(judged: JudgedParts) -> Gallery:
    """Return the gallery of the faulty parts that are rejected under another class's name."""
    shown = []
    for one in judged.splits[::-1]:
        labels = _labels(one, judged.point)
        for row in one.rows(is_faulty=True, is_rejected=True):
            if labels[row] not in (one.kind_of(one.parts.samples[row]), _ERROR):
                part = one.show(row, judged.point)
                shown.append(replace(part, claim=f"{part.claim} Its label is {labels[row]}."))
    note = "The line would reject these, as it should. Red is where it looked for a defect."
    return Gallery("Rejected, but as another class", note, draw_cards(shown))


def _likely_mistakes(evidence: InspectorEvidence) -> Gallery:
    """Return the gallery of the images that cross-validation puts in another class."""
    split = evidence.split
    found = []
    for sample, one in cross_validated(evidence.run_dir):
        label = int(np.argmax(one.probabilities))
        if label != sample.annotations[0].label and one.probabilities[label] >= _SURE:
            found.append((one.probabilities[label], split.classes[label], sample))
    found.sort(key=lambda row: -row[0])
    shown = [
        ShownPart(sample, f"In {split.class_of(sample)}, but looks like {other} ({chance:.2f})")
        for chance, other, sample in found
    ]
    note = "Training images, each judged by a model that had not seen it."
    return Gallery("Likely label mistakes", note, draw_cards(shown))


def _against_the_rest(split: SortedSplit, predictions: Predictions, name: str) -> Estimate:
    scores = np.array([one["probabilities"].get(name, 0) for one in predictions])
    is_own = np.array([split.class_of(sample) == name for sample in split.samples])
    return auroc(scores[~is_own], scores[is_own])


def _matrix(pairs: Confusion) -> dict[str, Any]:
    """Return the confusion matrix of the commonest classes. The rest share a row and a column."""
    images = _images_by_class(pairs)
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
