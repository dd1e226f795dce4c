"""The pipeline's view of a task that gives one score for each image."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.page import Sections
from coach_pipeline.reporting.summary import Parity
from coach_pipeline.runtime.inspectors import Inspector, Opener
from coach_pipeline.tasks.base import Assessment, Evidence, PredictRequest, Task
from coach_pipeline.tasks.drawings import save_picture
from coach_pipeline.tasks.inspection import outputs, report
from coach_pipeline.tasks.inspection.dataset import SortedDataset
from coach_pipeline.tasks.inspection.parts import MIN_AUROC, Parts, Predictions
from coach_pipeline.tasks.options import EvaluationOptions, Goal
from coach_pipeline.tasks.reference import check_outputs
from coach_pipeline.tasks.scores import Estimate, Objection, Scores, Threshold
from coach_pipeline.vision.drawing import contact_sheet
from coach_pipeline.vision.inspections import Inspection
from coach_pipeline.vision.labels import Sample, SortedImages, SortedSplit
from coach_pipeline.vision.patch_grid import NOK

_PREVIEWS = 6


class InspectionTask(Task):
    unit = "images"
    formats = outputs.FORMATS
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
    def restore(self, prediction: dict[str, Any], sample: Sample, threshold: float) -> Inspection:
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

    def read_splits(self, path: Path) -> dict[str, SortedSplit]:
        return {name: one for name, one in SortedImages.read(path).splits.items() if one.samples}

    def split_key(self, split: SortedSplit) -> str:
        return split.fingerprint()

    def split_size(self, split: SortedSplit) -> int:
        return len(split.samples)

    def predict(self, model: Inspector[Any], split: SortedSplit) -> Predictions:
        results = inspect_all(model, (sample.open for sample in split.samples))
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
        return {NOK: self.threshold(split, predictions(), options).value}

    def draw_previews(
        self, split: SortedSplit, predictions: Predictions, manifest: Manifest, folder: Path
    ) -> dict[str, Path]:
        ranked = sorted(zip(split.samples, predictions, strict=True), key=lambda p: -p[1]["score"])
        pictures = [
            self.restore(one, sample, manifest.fields["thresholds"][NOK]).draw(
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
            threshold = self.threshold(split, predictions, evidence.options)
        own, summary = Parts.of(split, predictions), self.score(split, predictions)
        scores = Scores.of(summary).model_copy(
            update={"estimate": self.estimate(split, predictions)}
        )
        parts = {"valid" if evidence.run_dir or evidence.test else "these images": own}
        summary.values.update(threshold=threshold.value, **_rates(own, threshold.value))
        if evidence.test:
            parts["test"] = Parts.of(*evidence.test)
            values = self.score(*evidence.test).values | _rates(parts["test"], threshold.value)
            summary.values.update({f"test_{name}": value for name, value in values.items()})

        goal = Goal.parse(evidence.options.goal)
        objections = list(own.objections(threshold.value, goal, self.advice))
        if scores.score is not None and scores.score < MIN_AUROC:
            reason = f"Its {scores.metric}, {scores.estimate}, is too near the 0.5 of guessing."
            objections.append(Objection(reason, self.advice))
        findings = [*own.findings(threshold.value), f"Its {scores.metric} is {scores.estimate}."]
        if "test" in parts:
            findings += [
                f"On test, i{line[1:]}" for line in parts["test"].findings(threshold.value)
            ]
        assessment = Assessment(
            summary, scores, objections, findings=findings, is_sure=not own.are_few
        )
        values = {
            "standings": report.standings(parts, threshold.value),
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
        return outputs.write_verdicts(model, request, out)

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
                result = self.restore(one, sample, threshold)
                claim = (
                    f"{split.class_of(sample)}: judged {result.verdict}, score {result.score:.3f}"
                )
                cards[kind].append(
                    report.card(result.draw(report.thumbnail(sample)), sample, claim)
                )
        return cards


def inspect_all(model: Inspector[Any], openers: Iterable[Opener]) -> Iterator[Any]:
    for result in model._stream(openers):
        if isinstance(result, InputError):
            raise result
        yield result


def _rates(parts: Parts, threshold: float) -> dict[str, Any]:
    rates = {
        "escape_rate": parts.escapes(threshold),
        "false_reject_rate": parts.false_rejects(threshold),
    }
    return {name: rate.value for name, rate in rates.items()}
