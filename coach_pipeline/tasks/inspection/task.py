"""The pipeline's view of a task that gives one score for each image."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.page import Sections
from coach_pipeline.reporting.summary import Parity
from coach_pipeline.runtime.inspectors import Inspector
from coach_pipeline.tasks.base import Assessment, Evidence, PredictRequest, Task
from coach_pipeline.tasks.drawings import save_picture
from coach_pipeline.tasks.inspection import report
from coach_pipeline.tasks.inspection.dataset import SortedDataset
from coach_pipeline.tasks.inspection.parts import MIN_AUROC, Parts, Predictions
from coach_pipeline.tasks.options import EvaluationOptions, Goal
from coach_pipeline.tasks.reference import check_outputs
from coach_pipeline.tasks.sample_images import describe_images, write_profile
from coach_pipeline.tasks.scores import Estimate, Objection, Scores, Threshold
from coach_pipeline.tasks.verdict_lines import write_verdicts
from coach_pipeline.tasks.verdicts import (
    Verdicts,
    lead_with_verdicts,
    nearest_to_meet,
)
from coach_pipeline.vision.drawing import contact_sheet
from coach_pipeline.vision.inspections import Inspection
from coach_pipeline.vision.labels import Sample, SortedImages, SortedSplit
from coach_pipeline.vision.patch_grid import NOK
from coach_pipeline.vision.rules import Rules

_PREVIEWS = 6


class InspectionTask(Task):
    unit = "images"
    formats = ("verdicts", "csv", "jsonl")
    dataset_type: type[SortedDataset]
    advice: str  # What to try when the model is too weak.

    @abstractmethod
    def threshold(
        self, split: SortedSplit, predictions: Predictions, options: EvaluationOptions
    ) -> Threshold: ...

    @abstractmethod
    def estimate(self, split: SortedSplit, predictions: Predictions) -> Estimate:
        """Of the first score."""

    @abstractmethod
    def restore(
        self, prediction: dict[str, Any], sample: Sample, threshold: float, rules: Rules
    ) -> Inspection:
        """What the model gave for that image."""

    @abstractmethod
    def add_details(
        self, assessment: Assessment, evidence: Evidence, threshold: Threshold
    ) -> dict[str, Any]:
        """Adds its own scores and findings. Returns the page's tables, galleries and matrix."""

    def read_dataset(self, folder: Path, options: ReadOptions) -> SortedDataset:
        (dataset := self.dataset_type(folder, options)).problems.raise_errors()
        return dataset

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        return self.dataset_type(folder, options).check()

    def problems(self, dataset: SortedDataset) -> Problems:
        return dataset.problems

    def labelled_images(self, dataset: SortedDataset) -> SortedImages:
        return dataset._labels

    def read_splits(self, path: Path) -> dict[str, SortedSplit]:
        return {name: one for name, one in SortedImages.read(path).splits.items() if one.samples}

    def split_key(self, split: SortedSplit) -> str:
        return split.fingerprint()

    def split_size(self, split: SortedSplit) -> int:
        return len(split.samples)

    def describe_data(self, splits: Mapping[str, SortedSplit]) -> dict[str, Any]:
        return describe_images(splits["train"])

    def write_profile(
        self, model: Callable[[], Any], splits: Mapping[str, Any], path: Path
    ) -> None:
        write_profile(model(), splits, path)

    def predict(self, model: Inspector[Any], split: SortedSplit) -> Predictions:
        results = model._stream(model._reader.opener(sample) for sample in split.samples)
        return [
            {"file_name": sample.file_name, "score": result.score}
            | {"patch_map": result._patch_map.astype(float).round(4).tolist()}
            | self.own_fields(result)
            for sample, result in zip(split.samples, results, strict=True)
        ]

    def own_fields(self, result: Any) -> dict[str, Any]:
        return {}

    def check_parity(
        self,
        run_dir: Path,
        model: Inspector[Any],
        split: SortedSplit,
        predictions: Callable[[], Any],
    ) -> Parity:
        resize = model.description.preprocessing.apply
        return check_outputs(run_dir, model, split.samples, lambda sample: resize(sample.open()))

    def choose_thresholds(
        self, split: SortedSplit, predictions: Callable[[], Predictions], options: EvaluationOptions
    ) -> dict[str, float]:
        return {NOK: self._chosen_threshold(split, predictions(), options).value}

    def draw_previews(
        self, split: SortedSplit, predictions: Predictions, manifest: Manifest, folder: Path
    ) -> dict[str, Path]:
        ranked = sorted(zip(split.samples, predictions, strict=True), key=lambda p: -p[1]["score"])
        pictures = [
            self.restore(one, sample, manifest.fields["thresholds"][NOK], Rules()).draw(
                report.thumbnail(sample)
            )
            for sample, one in ranked[:_PREVIEWS]
        ]
        sheet = contact_sheet(pictures, columns=3, side=report.CARD_SIDE)
        return {"highest_scores": save_picture(sheet, folder / "sheet.jpg", quality=75)}

    def assess(self, evidence: Evidence) -> Assessment:
        split, predictions = evidence.split, evidence.predictions
        threshold = Threshold(evidence.model.description.threshold, "It is the model's own.")
        if evidence.run_dir:
            threshold = self._chosen_threshold(split, predictions, evidence.options)
        own, summary = Parts.of(split, predictions), self.score(split, predictions)
        scores = Scores.of(summary).model_copy(
            update={"estimate": self.estimate(split, predictions)}
        )
        parts = {"valid" if evidence.run_dir or evidence.test else "these images": own}
        verdicts = {next(iter(parts)): self._verdicts(evidence, split, predictions, threshold)}
        summary.values["threshold"] = threshold.value
        if evidence.test:
            parts["test"] = Parts.of(*evidence.test)
            verdicts["test"] = self._verdicts(evidence, *evidence.test, threshold)
            on_test = self.score(*evidence.test).values
            summary.values.update({f"test_{name}": value for name, value in on_test.items()})

        goal, first = Goal.parse(evidence.options.goal), next(iter(verdicts.values()))
        objections = [*own.objections(threshold.value, goal, self.advice)]
        objections += first.always_wrong(self.advice)
        if scores.score is not None and scores.score < MIN_AUROC:
            reason = f"Its {scores.metric}, {scores.estimate}, is too near the 0.5 of guessing."
            objections.append(Objection(reason, self.advice))
        findings = [f"Its {scores.metric} is {scores.estimate}."]
        assessment = Assessment(
            summary, scores, objections, findings=findings, is_sure=not own.are_few
        )
        lead_with_verdicts(assessment, first, verdicts.get("test"), goal)
        values = {
            "standings": report.standings(parts, verdicts),
            "threshold": threshold,
            "histograms": report.histograms(parts, threshold.value),
            "matrix": None,
        }
        details = self.add_details(assessment, evidence, threshold)
        assessment.sections = Sections(report.TEMPLATE, values | details)
        return assessment

    def predict_files(
        self, model: Inspector[Any], request: PredictRequest, out: TextIO
    ) -> dict[str, Any]:
        return write_verdicts(model, request, out)

    def worst_cards(self, evidence: Evidence, threshold: float) -> dict[str, list[dict[str, str]]]:
        """The faulty parts with the lowest scores and the good ones with the highest."""
        splits = [(evidence.split, evidence.predictions), *filter(None, [evidence.test])]
        rows = [
            (one, sample, split)
            for split, all_ in splits
            for sample, one in zip(split.samples, all_, strict=True)
        ]
        cards: dict[str, list[dict[str, str]]] = {"faulty": [], "good": []}
        for kind, sign in (("faulty", 1), ("good", -1)):
            own = [row for row in rows if row[2].is_faulty(row[1]) == (kind == "faulty")]
            for one, sample, split in sorted(own, key=lambda row: sign * row[0]["score"])[
                : report.CARDS
            ]:
                result = self.restore(one, sample, threshold, evidence.model._rules)
                claim = (
                    f"{split.class_of(sample)}: judged {result.verdict}, score {result.score:.3f}"
                )
                cards[kind].append(
                    report.card(result.draw(report.thumbnail(sample)), sample, claim)
                )
        return cards

    def _verdicts(
        self, evidence: Evidence, split: SortedSplit, predictions: Predictions, threshold: Threshold
    ) -> Verdicts:
        model = evidence.model
        is_rejected = [
            self.restore(one, sample, threshold.value, model._rules).verdict != "ok"
            for sample, one in zip(split.samples, predictions, strict=True)
        ]
        is_faulty = np.array([*map(split.is_faulty, split.samples)])
        return Verdicts(is_faulty, np.array(is_rejected)).with_frame_checks(model, split)

    def _chosen_threshold(
        self, split: SortedSplit, predictions: Predictions, options: EvaluationOptions
    ) -> Threshold:
        own, goal = self.threshold(split, predictions, options), Goal.parse(options.goal)
        is_faulty = np.array([*map(split.is_faulty, split.samples)])
        scores = np.array([one["score"] for one in predictions])
        value = nearest_to_meet(goal, is_faulty, scores, own.value)
        if value is None or value == own.value:
            return own
        return Threshold(value, "It was moved to meet the goal for parts.")
