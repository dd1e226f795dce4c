"""Classification, as the pipeline sees it."""

from collections import Counter
from statistics import fmean
from typing import Any

import numpy as np

from coach_pipeline.contract.errors import SettingsError
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.base import Assessment, Evidence
from coach_pipeline.tasks.inspection import report
from coach_pipeline.tasks.inspection.dataset import ClassFolders
from coach_pipeline.tasks.inspection.parts import Parts, Predictions
from coach_pipeline.tasks.inspection.task import InspectionTask
from coach_pipeline.tasks.intervals import auroc
from coach_pipeline.tasks.options import EvaluationOptions, Goal, RuleSettings
from coach_pipeline.tasks.scores import Estimate, Objection, Threshold
from coach_pipeline.vision.inspections import Classification
from coach_pipeline.vision.labels import Sample, SortedSplit
from coach_pipeline.vision.rules import Rules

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

    def own_fields(self, result: Classification) -> dict[str, Any]:
        return {"probabilities": result.probabilities, "good_classes": result._good_classes}

    def restore(
        self, prediction: dict[str, Any], sample: Sample, threshold: float, rules: Rules
    ) -> Classification:
        return Classification(
            prediction["score"],
            threshold,
            (sample.width, sample.height),
            np.array(prediction["patch_map"], np.float32),
            prediction["probabilities"],
            prediction["good_classes"],
        )

    def estimate(self, split: SortedSplit, predictions: Predictions) -> Estimate:
        """Of faulty against good. Without both, the mean of each class against the rest."""
        if (of_parts := Parts.of(split, predictions).auroc).value is not None:
            return of_parts
        each = [_against_the_rest(split, predictions, name).value for name in split.classes]
        return Estimate(fmean(known) if (known := [v for v in each if v is not None]) else None)

    def score(self, split: SortedSplit, predictions: Predictions) -> Summary:
        truth = [split.class_of(sample) for sample in split.samples]
        guesses = [max(p["probabilities"], key=p["probabilities"].get) for p in predictions]
        is_right = np.equal(truth, guesses)
        confidence = np.array([max(one["probabilities"].values()) for one in predictions])
        bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
        rows: list[dict[str, Value]] = [
            {
                "class": name,
                "images": int((own := np.equal(truth, name)).sum()),
                "auroc": _against_the_rest(split, predictions, name).value,
                "recall": float(is_right[own].mean()) if own.any() else None,
            }
            for name in split.classes
        ]
        values: dict[str, Value] = {
            "auroc": self.estimate(split, predictions).value,
            "accuracy": float(is_right.mean()),
            "calibration_error": float(
                abs(np.bincount(bins, is_right - confidence)).sum() / len(bins)
            ),
        }
        return Summary(values, {"per_class": rows})

    def threshold(
        self, split: SortedSplit, predictions: Predictions, options: EvaluationOptions
    ) -> Threshold:
        parts, goal = Parts.of(split, predictions), Goal.parse(options.goal)
        if not (len(parts.good) and len(parts.faulty)):
            return Threshold(0.5, "The default, as there are not both good and faulty parts.")
        scores = np.unique([0, *parts.good, *parts.faulty])
        # Half way between neighbours, so far from the scores on either side.
        candidates = np.array(
            sorted([0.5, *(scores[1:] + scores[:-1]) / 2], key=lambda t: abs(t - 0.5))
        )
        measures, reason = parts.measures(candidates.tolist()), "It was chosen for the best F1."
        wanted = measures["f1"]
        if goal.least and (meets := measures[goal.measure] >= goal.least).any():
            other = measures["precision" if goal.measure == "recall" else "recall"]
            wanted, reason = np.where(meets, other, -1), f"It was chosen to meet {goal}."
        return Threshold(float(candidates[wanted.argmax()]), reason)

    def add_details(
        self, assessment: Assessment, evidence: Evidence, threshold: Threshold
    ) -> dict[str, Any]:
        split = evidence.split
        results = [
            (sample, split.class_of(sample), self.restore(one, sample, threshold.value, Rules()))
            for sample, one in zip(split.samples, evidence.predictions, strict=True)
        ]
        pairs = Counter((name, result.label) for _, name, result in results)
        images = Counter(name for _, name, _ in results)
        assessment.objections += [
            Objection(
                f"It never finds {name}: none of {count} images.", self.advice, "missed_class"
            )
            for name, count in images.items()
            if count >= _MIN_IMAGES and not pairs[name, name]
        ]
        if not split.good:
            assessment.findings[0] = "No class is of good parts, so every verdict is nok."
        worst = sorted(results, key=lambda row: row[2].probabilities.get(row[1], 0))[: report.CARDS]
        cards = [
            report.card(
                result.draw(report.thumbnail(sample)),
                sample,
                f"{name}: judged {result.label} ({result.probabilities[result.label]:.2f})",
            )
            for sample, name, result in worst
        ]
        galleries = {"The worst images": ("Red is where it looked for a defect.", cards)}
        if evidence.run_dir:
            suspects = [
                report.card(
                    report.thumbnail(sample),
                    sample,
                    f"In {name}, but looks like {found['class']} ({found['score']:.2f})",
                )
                for sample, name, found in report.training_suspects(evidence)
                if found["score"] >= _SURE
            ]
            note = "Training images, each judged by a model that had not seen it."
            galleries["Likely label mistakes"] = note, suspects
        tables = {"Classes": assessment.summary.tables["per_class"]}
        return {"tables": tables, "galleries": galleries, "matrix": _matrix(pairs, images)}


def _against_the_rest(split: SortedSplit, predictions: Predictions, name: str) -> Estimate:
    scores = np.array([one["probabilities"].get(name, 0) for one in predictions])
    is_own = np.array([split.class_of(sample) == name for sample in split.samples])
    return auroc(scores[~is_own], scores[is_own])


def _matrix(pairs: Counter[tuple[str, str]], images: Counter[str]) -> dict[str, Any]:
    """The commonest classes. The rest share a row and a column."""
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
