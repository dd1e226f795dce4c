"""The pipeline's view of a task that gives one score for each image."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from coach_pipeline.contract.labels import Sample, SortedImages, SortedSplit
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.page import Sections
from coach_pipeline.reporting.summary import Parity
from coach_pipeline.tasks.base import Assessment, Evidence, PredictRequest
from coach_pipeline.tasks.drawings import save_picture
from coach_pipeline.tasks.image_task import ImageTask
from coach_pipeline.tasks.inspection import report
from coach_pipeline.tasks.inspection.calibration import calibrate_scores
from coach_pipeline.tasks.inspection.dataset import SortedDataset
from coach_pipeline.tasks.inspection.parts import MIN_AUROC, Parts, Predictions
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.reference import check_outputs
from coach_pipeline.tasks.scores import Estimate, Objection, Scores, Threshold
from coach_pipeline.tasks.thresholds import Calibration
from coach_pipeline.tasks.verdict_lines import write_verdicts
from coach_runtime.images.drawing import contact_sheet
from coach_runtime.models.image_model import require_read
from coach_runtime.models.inspectors import Inspector
from coach_runtime.models.manifest import Manifest
from coach_runtime.verdicts.frames import Frame
from coach_runtime.verdicts.operating_point import NOK, OperatingPoint, Prediction, decide, judge

_PREVIEWS = 6


class InspectionTask(ImageTask):
    formats = ("verdicts", "csv", "jsonl")
    dataset_type: type[SortedDataset]
    advice: str  # What to try when the model is too weak.
    scores_are_distances = False  # From the good parts. If not, they are probabilities.

    @abstractmethod
    def estimate(self, split: SortedSplit, predictions: Predictions) -> Estimate:
        """Of the first score."""

    @abstractmethod
    def restore(self, stored: dict[str, Any], size_wh: tuple[int, int]) -> Prediction:
        """Return what the model gave for that image, but for its frame."""

    @abstractmethod
    def add_details(self, assessment: Assessment, evidence: Evidence) -> dict[str, Any]:
        """Add its own scores and findings. Return the page's tables, galleries and matrix."""

    def read_dataset(self, folder: Path, options: ReadOptions) -> SortedDataset:
        (dataset := self.dataset_type(folder, options)).problems.raise_errors()
        return dataset

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        return self.dataset_type(folder, options).check()

    def problems(self, dataset: SortedDataset) -> Problems:
        return dataset.problems

    def labelled_images(self, dataset: SortedDataset) -> SortedImages:
        return dataset.labels

    def read_splits(self, path: Path) -> dict[str, SortedSplit]:
        return {name: one for name, one in SortedImages.read(path).splits.items() if one.samples}

    def shows_no_defect(self, split: SortedSplit, sample: Sample) -> bool:
        return not split.is_faulty(sample)

    def parts(self, model: object, split: SortedSplit, predictions: Predictions) -> LabelledParts:
        restored = [
            replace(self.restore(one, (s.width, s.height)), frame=Frame.from_json(one["frame"]))
            for s, one in zip(split.samples, predictions, strict=True)
        ]
        is_faulty = np.array([*map(split.is_faulty, split.samples)], np.bool_)
        return LabelledParts(split.samples, is_faulty, restored)

    def calibrate(self, evidence: Evidence) -> Calibration:
        parts = self.parts(evidence.model, evidence.split, evidence.predictions)
        return calibrate_scores(evidence, parts, self.scores_are_distances)

    def predict(self, model: Inspector, split: SortedSplit) -> Predictions:
        results: Iterator[Any] = map(
            require_read, model.predict_all(map(model.reader.opener, split.samples))
        )
        return [
            {"file_name": sample.file_name, "score": result.score}
            | {"patch_map": result.patch_map.astype(float).round(4).tolist()}
            | {"frame": result.frame.as_json()}
            | self.own_fields(result)
            for sample, result in zip(split.samples, results, strict=True)
        ]

    def own_fields(self, result: Any) -> dict[str, Any]:
        return {}

    def check_parity(
        self,
        run_dir: Path,
        model: Inspector,
        split: SortedSplit,
        predictions: Callable[[], Any],
    ) -> Parity:
        resize = model.description.preprocessing.apply
        return check_outputs(run_dir, model, split.samples, lambda sample: resize(sample.open()))

    def draw_previews(
        self, split: SortedSplit, predictions: Predictions, manifest: Manifest, folder: Path
    ) -> dict[str, Path]:
        ranked = sorted(zip(split.samples, predictions, strict=True), key=lambda p: -p[1]["score"])
        point = OperatingPoint(manifest.fields["thresholds"])
        pictures = [
            judge(self.restore(one, (s.width, s.height)), point).draw(report.thumbnail(s))
            for s, one in ranked[:_PREVIEWS]
        ]
        sheet = contact_sheet(pictures, columns=3, side=report.CARD_SIDE)
        return {"highest_scores": save_picture(sheet, folder / "sheet.jpg", quality=75)}

    def assess(self, evidence: Evidence) -> Assessment:
        split, predictions = evidence.split, evidence.predictions
        calibration = self.calibrate(evidence) if evidence.run_dir else None
        threshold = Threshold(evidence.model.description.threshold, "It is the model's own.")
        if calibration:
            threshold = calibration.thresholds[NOK]
        own, summary = Parts.of(split, predictions), self.score(split, predictions)
        scores = Scores.of(summary).model_copy(
            update={"estimate": self.estimate(split, predictions)}
        )
        parts = {"valid" if evidence.run_dir or evidence.test else "these images": own}
        summary.values["threshold"] = threshold.value
        if evidence.test:
            parts["test"] = Parts.of(*evidence.test)
            on_test = self.score(*evidence.test).values
            summary.values.update({f"test_{name}": value for name, value in on_test.items()})
        goal = Goal.parse(evidence.options.goal)
        objections = [*own.objections(threshold.value, goal, self.advice)]
        if scores.score is not None and scores.score < MIN_AUROC:
            reason = f"Its {scores.metric}, {scores.estimate}, is too near the 0.5 of guessing."
            objections.append(Objection(reason, self.advice))
        findings = [f"Its auroc is {scores.estimate}."] if scores.metric == "auroc" else []
        assessment = Assessment(
            summary, scores, objections, findings=findings, is_sure=not own.are_few
        )
        knows_good_parts = bool(evidence.model.description.good_classes)
        self.add_verdicts(assessment, evidence, calibration, knows_good_parts)
        details = self.add_details(assessment, evidence)
        if calibration:
            details["galleries"] |= report.left_out(calibration.look_faulty)
        values = {
            "standings": report.standings(parts, self.verdicts(evidence, calibration)),
            "threshold": threshold,
            "histograms": report.histograms(parts, threshold.value),
            "matrix": None,
        }
        assessment.sections = Sections(report.TEMPLATE, values | details)
        return assessment

    def predict_files(
        self, model: Inspector, request: PredictRequest, out: TextIO
    ) -> dict[str, Any]:
        return write_verdicts(model, request, out)

    def worst_cards(self, evidence: Evidence) -> dict[str, list[dict[str, str]]]:
        """The faulty parts with the lowest scores and the good ones with the highest."""
        point, rows = evidence.model.operating_point, []
        for split, stored in [
            (evidence.split, evidence.predictions),
            *filter(None, [evidence.test]),
        ]:
            parts = self.parts(evidence.model, split, stored)
            for sample, one, score in zip(
                split.samples, parts.predictions, parts.scores(point).tolist(), strict=True
            ):
                rows.append((score, split.is_faulty(sample), split.class_of(sample), sample, one))
        cards: dict[str, list[dict[str, str]]] = {"faulty": [], "good": []}
        for kind, sign in (("faulty", 1), ("good", -1)):
            own = [row for row in rows if row[1] == (kind == "faulty")]
            own.sort(key=lambda row: sign * row[0])
            for score, _, name, sample, one in own[: report.CARDS]:
                claim = f"{name}: judged {decide(one, point).verdict}, score {score:.3f}"
                picture = judge(one, point).draw(report.thumbnail(sample))
                cards[kind].append(report.card(picture, sample, claim))
        return cards
