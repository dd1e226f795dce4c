"""What classification and anomaly detection share: one score for each image."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from coach_pipeline.contract.labels import Sample, SortedImages, SortedSplit
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.galleries import ShownPart, draw_cards
from coach_pipeline.reporting.page import Gallery, Sections, as_data_uri
from coach_pipeline.reporting.pictures import save_picture
from coach_pipeline.reporting.plots import figure, panel, ticks
from coach_pipeline.reporting.summary import Parity, Value, title_of
from coach_pipeline.tasks.base import Assessment, PredictRequest
from coach_pipeline.tasks.image_task import ImageTask, JudgedParts, check_outputs
from coach_pipeline.tasks.inspection.calibration import (
    MIN_AUROC,
    InspectorEvidence,
    PartScores,
    Predictions,
    calibrate_scores,
)
from coach_pipeline.tasks.labelled_dataset import ClassFolders, GoodParts
from coach_pipeline.tasks.labelled_parts import LabelledParts, with_poses
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.outputs import write_verdicts
from coach_pipeline.tasks.rates import describe_expected
from coach_pipeline.tasks.scores import Estimate, Objection, Scores, Threshold
from coach_pipeline.tasks.thresholds import Calibration
from coach_pipeline.tasks.wrong_verdicts import JudgedSplit
from coach_runtime.images.drawing import contact_sheet, shrunk
from coach_runtime.models.image_model import require_read
from coach_runtime.models.inspectors import Inspector
from coach_runtime.models.manifest import Manifest
from coach_runtime.verdicts.frames import Floats, Frame
from coach_runtime.verdicts.operating_point import (
    NOK,
    UNKNOWN_THRESHOLD,
    AnomalyPrediction,
    ClassPrediction,
    OperatingPoint,
    Prediction,
    judge,
    score_of,
)

_TEMPLATE = Path(__file__).with_name("templates") / "inspection.html"
_PREVIEW_SIDE, _PREVIEWS, _BINS, _CLOSE_CALLS = 260, 6, 24, 3


@dataclass
class Details:
    """One task's own sections of the report. Tables and matrices go by their titles."""

    tables: dict[str, list[dict[str, Value]]]
    matrices: dict[str, dict[str, Any]] = field(default_factory=dict)
    galleries: list[Gallery] = field(default_factory=list)


class InspectionTask(ImageTask[Inspector, SortedSplit, Predictions]):
    formats = ("verdicts", "csv", "jsonl")
    dataset_type: type[GoodParts | ClassFolders]
    advice: str  # What to try when the model is too weak.
    scores_are_distances = False  # From the good parts. If not, they are probabilities.

    @abstractmethod
    def estimate(self, split: SortedSplit, predictions: Predictions) -> Estimate:
        """Return the first score, with its interval."""

    @abstractmethod
    def add_details(
        self, assessment: Assessment, evidence: InspectorEvidence, judged: JudgedParts
    ) -> Details:
        """Add its own scores and findings, and return its own sections of the report."""

    def read_dataset(self, folder: Path, options: ReadOptions) -> GoodParts | ClassFolders:
        return self.dataset_type.read(folder, options)

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        return self.dataset_type(folder, options).check()

    def read_splits(self, path: Path) -> dict[str, SortedSplit]:
        return {name: one for name, one in SortedImages.read(path).splits.items() if one.samples}

    def predict(self, model: Inspector, split: SortedSplit) -> Predictions:
        results = map(require_read, model.predict_all(map(model.reader.opener, split.samples)))
        return list(map(_as_json, split.samples, results))

    def parts(
        self,
        model: Inspector,
        split: SortedSplit,
        predictions: Predictions,
        frames_of: object = None,
    ) -> LabelledParts:
        """Return the split's parts. Their frames are stored with the predictions."""
        is_faulty = np.array([*map(split.is_faulty, split.samples)], np.bool_)
        restored = list(map(_from_json, split.samples, predictions))
        located = with_poses(restored, split.samples, model.operating_point.rules)
        return LabelledParts(split.samples, is_faulty, located)

    def calibrate(self, evidence: InspectorEvidence) -> Calibration:
        parts = self.parts(evidence.model, evidence.split, evidence.predictions)
        return calibrate_scores(evidence, parts, self.scores_are_distances)

    def check_parity(
        self, run_dir: Path, model: Inspector, split: SortedSplit, predictions: object
    ) -> Parity:
        return check_outputs(run_dir, model, split, model.description.inputs)

    def draw_previews(
        self, split: SortedSplit, predictions: Predictions, manifest: Manifest, folder: Path
    ) -> dict[str, Path]:
        ranked = sorted(zip(split.samples, predictions, strict=True), key=lambda p: -p[1]["score"])
        point = OperatingPoint(
            manifest.fields["thresholds"], unknown_threshold=manifest.fields.get(UNKNOWN_THRESHOLD)
        )
        drawn = [
            judge(_from_json(sample, stored), point).draw(shrunk(sample.open(), _PREVIEW_SIDE)[0])
            for sample, stored in ranked[:_PREVIEWS]
        ]
        sheet = contact_sheet(drawn, columns=3, side=_PREVIEW_SIDE)
        return {"highest_scores": save_picture(sheet, folder / "sheet.jpg", quality=75)}

    def assess(self, evidence: InspectorEvidence) -> Assessment:
        judged = self.judge_parts(evidence)
        threshold = Threshold(evidence.model.threshold, "It is the model's own.")
        if judged.calibration:
            threshold = judged.calibration.thresholds[NOK]
        own = PartScores.of(evidence.split, evidence.predictions)
        assessment = self._assess_scores(evidence, own, threshold.value)

        by_split = {evidence.name: own}
        if evidence.test:
            by_split["test"] = PartScores.of(*evidence.test)
            on_test = self.score(*evidence.test).values
            assessment.summary.values.update({f"test_{name}": v for name, v in on_test.items()})
        judged.add_to(assessment, evidence.options, bool(evidence.model.description.good_classes))

        details = self.add_details(assessment, evidence, judged)
        if judged.calibration:
            details.galleries.append(_left_out(judged.calibration.look_faulty))
        details.galleries.append(_close_calls(judged, threshold.value))
        values = {
            "standings": [_standing(one, by_split[one.name]) for one in judged.splits],
            "threshold": threshold,
            "expected": describe_expected(judged.calibration),
            "histograms": _histograms(by_split, threshold.value),
            "details": details,
        }
        assessment.sections = Sections(_TEMPLATE, values)
        return assessment

    def predict_files(
        self, model: Inspector, request: PredictRequest, out: TextIO
    ) -> dict[str, Any]:
        return write_verdicts(model, request, out)

    def _assess_scores(
        self, evidence: InspectorEvidence, own: PartScores, threshold: float
    ) -> Assessment:
        summary = self.score(evidence.split, evidence.predictions)
        estimate = self.estimate(evidence.split, evidence.predictions)
        scores = Scores.of(summary).model_copy(update={"estimate": estimate})
        summary.values["threshold"] = threshold
        objections = [*own.objections(threshold, Goal.parse(evidence.options.goal), self.advice)]
        if scores.score is not None and scores.score < MIN_AUROC:
            reason = f"Its {title_of(scores.metric)}, {estimate}, is too near the 0.5 of guessing."
            objections.append(Objection(reason, self.advice))
        return Assessment(summary, scores, objections)


def _as_json(sample: Sample, prediction: Prediction) -> dict[str, Any]:
    assert isinstance(prediction, AnomalyPrediction | ClassPrediction)
    assert prediction.frame
    stored = {"file_name": sample.file_name, **_seen_as_json(prediction)}
    stored["frame"] = prediction.frame.as_json()
    if isinstance(prediction, ClassPrediction):
        stored["probabilities"] = prediction.probabilities
        stored["good_classes"] = prediction.good_classes
        if prediction.unknown:
            stored["unknown"] = _seen_as_json(prediction.unknown)
    return stored


def _seen_as_json(prediction: AnomalyPrediction | ClassPrediction) -> dict[str, Any]:
    patch_map = prediction.patch_map.astype(float).round(4).tolist()
    return {"score": prediction.score, "patch_map": patch_map}


def _from_json(sample: Sample, stored: dict[str, Any]) -> Prediction:
    def seen(one: dict[str, Any]) -> tuple[float, Floats, tuple[int, int]]:
        return one["score"], np.array(one["patch_map"], np.float32), (sample.width, sample.height)

    frame = Frame.from_json(stored["frame"])
    if "probabilities" not in stored:
        return AnomalyPrediction(*seen(stored), frame=frame)
    unknown = AnomalyPrediction(*seen(stored["unknown"])) if "unknown" in stored else None
    classes = stored["probabilities"], stored["good_classes"]
    return ClassPrediction(*seen(stored), *classes, unknown, frame=frame)


def _standing(judged: JudgedSplit, scores: PartScores) -> dict[str, Value]:
    passed, rejected = (f"{wrong:,} of {of:,}" for wrong, of in judged.verdicts.mistakes().values())
    row = {"split": judged.name, "faulty_parts_passed": passed, "good_parts_rejected": rejected}
    return {**row, "auroc": str(scores.auroc)}


def _left_out(samples: Sequence[Sample]) -> Gallery:
    """Return the gallery of the images that are filed as good, and look faulty."""
    note = (
        "They were left out of the model and of its threshold. Move each faulty one to a folder of "
        "its defect. To have a good one learnt, put a copy in `DIR/good` and run "
        "`coach labels add NAME DIR`."
    )
    cards = draw_cards([ShownPart(sample, "Left out.") for sample in samples])
    return Gallery("Good images that look faulty", note, cards)


def _close_calls(judged: JudgedParts, threshold: float) -> Gallery:
    """Return the gallery of the right verdicts that lie nearest to the threshold, on each side."""
    shown = []
    for is_faulty in (True, False):
        rows = [
            (abs(score_of(one.parts.predictions[row], judged.point) - threshold), one, row)
            for one in judged.splits
            for row in one.rows(is_faulty, is_rejected=is_faulty)
        ]
        rows.sort(key=itemgetter(0))
        shown += [one.show(row, judged.point) for _, one, row in rows[:_CLOSE_CALLS]]
    note = "These verdicts are right. A small change of the threshold would turn them first."
    return Gallery("Right, and nearest to the threshold", note, draw_cards(shown))


def _histograms(parts: Mapping[str, PartScores], threshold: float) -> list[str]:
    """Plot each split's good and faulty parts' scores, as a picture of its own."""
    every = np.concatenate(
        [[threshold], *(s for one in parts.values() for s in (one.good, one.faulty))]
    )
    edges = np.linspace(every.min(), every.max() + 1e-6, _BINS + 1)
    x_ticks = ticks(edges[-1], 1e-4, edges[0])
    pictures = []
    for name, one in parts.items():
        counts = {
            kind: np.histogram(s, edges)[0]
            for kind, s in (("good", one.good), ("faulty", one.faulty))
        }
        lines = {
            kind: list(zip(edges.repeat(2), [0, *count.repeat(2), 0], strict=True))
            for kind, count in counts.items()
        }
        top = max(count.max() for count in counts.values())
        lines["threshold"] = [(threshold, 0), (threshold, top)]
        plot = figure([panel(f"Parts in {name}", "score", lines, x_ticks=x_ticks)])
        pictures.append(as_data_uri(plot.encode(), "image/svg+xml"))
    return pictures
