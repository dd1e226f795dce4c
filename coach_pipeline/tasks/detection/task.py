"""Object detection, as the pipeline sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from coach_pipeline.contract.average_precision import Matches
from coach_pipeline.contract.labels import LabelledImages, Split
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.summary import Parity, Summary
from coach_pipeline.tasks.base import Assessment, Dataset, Evidence, PredictRequest
from coach_pipeline.tasks.detection import parity, report, unrelated_prompts
from coach_pipeline.tasks.detection.measurement import compare_sizes
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.predictions import Results, predict_split
from coach_pipeline.tasks.detection.split_results import SplitResults, compare_models
from coach_pipeline.tasks.detection.thresholds import Curve, calibrate_parts, choose, detected_parts
from coach_pipeline.tasks.detection.unrelated_prompts import PromptCheck, UnrelatedScores
from coach_pipeline.tasks.image_task import ImageTask, check_outputs
from coach_pipeline.tasks.labelled_dataset import ImageDataset, check, splits_of
from coach_pipeline.tasks.labelled_parts import FramesOf, LabelledParts
from coach_pipeline.tasks.options import Goal
from coach_pipeline.tasks.outputs import FileDetections, write_verdicts
from coach_pipeline.tasks.rates import describe_expected
from coach_pipeline.tasks.rules.checks import require_to_apply
from coach_pipeline.tasks.rules.settings import RuleSettings
from coach_pipeline.tasks.scores import Scores, Threshold
from coach_pipeline.tasks.thresholds import Calibration
from coach_runtime import files
from coach_runtime.errors import SettingsError, unknown_name
from coach_runtime.models.dense_graph import UNKNOWN_SCORES
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.detector_graph import DEFAULT_THRESHOLD
from coach_runtime.models.manifest import Manifest
from coach_runtime.models.prompts import choose_classes
from coach_runtime.storage import read_versioned, write_text
from coach_runtime.verdicts.operating_point import OperatingPoint
from coach_runtime.verdicts.results import UNKNOWN

_MASK_PREVIEWS = 6
DetectorEvidence = Evidence[DetectorModel, Split, Results]


class DetectionTask(ImageTask[DetectorModel, Split, Results]):
    name = "detection"
    formats = ("coco", "csv", "jsonl", "verdicts")

    def read_dataset(self, folder: Path, options: ReadOptions) -> ImageDataset:
        return ImageDataset.read(folder, options)

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        return check(folder, options)

    def check_rules(self, data: Dataset | Split, rules: RuleSettings) -> None:
        assert isinstance(data, ImageDataset | Split)
        rules.require_classes_among(data.classes, also=[UNKNOWN])
        splits = splits_of(data)
        has_masks = any(split.has_masks for split in splits)
        has_objects = any(sample.annotations for split in splits for sample in split.samples)
        if has_objects and not has_masks and any(one.width for _, one in rules.all_limits()):
            raise SettingsError(
                "A limit on `width` needs masks, and the labels are boxes alone. Outline the "
                "defects, or limit their length or area."
            )
        require_to_apply(rules, splits)

    def read_splits(self, path: Path) -> dict[str, Split]:
        splits = LabelledImages.read(path).splits
        return {name: split for name, split in splits.items() if split.samples}

    def describe_data(self, splits: Mapping[str, Split]) -> dict[str, Any]:
        sizes = np.array([(sample.width, sample.height) for sample in splits["train"].samples])
        return {
            "max_detections": max(splits[name].detection_limit for name in ("train", "valid")),
            "image_sizes": [sizes.min(axis=0).tolist(), sizes.max(axis=0).tolist()],
        } | super().describe_data(splits)

    def predict(self, model: DetectorModel, split: Split) -> Results:
        return predict_split(model, split)

    def predict_unseen(self, model: DetectorModel, split: Split) -> Results:
        return predict_split(model, split, every_class=model.takes_text)

    def score(self, split: Split, predictions: Results) -> Summary:
        return score_detections(split, predictions)

    def check_parity(
        self, run_dir: Path, model: DetectorModel, split: Split, predictions: Callable[[], Results]
    ) -> Parity:
        if not model.takes_text:
            # Before suppression, where the last digit of an overlap can decide which box stays.
            tiles = model.description.inputs
            return check_outputs(
                run_dir, model, split, lambda image: {"images": next(tiles(image))[1][None]}
            )
        reference = read_versioned(run_dir / files.REFERENCE, 1)
        first = split.model_copy(update={"samples": split.samples[: reference["images"]]})
        ids = {sample.id for sample in first.samples}
        ours = [result for result in predictions() if result["image_id"] in ids]
        return parity.compare(first, reference["results"], ours)

    def parts(
        self, model: DetectorModel, split: Split, predictions: Results, frames_of: FramesOf
    ) -> LabelledParts:
        rules = model.operating_point.rules
        return detected_parts(split, predictions, rules, frames_of(model, split))

    def calibrate(self, evidence: DetectorEvidence) -> Calibration:
        split = evidence.split
        options = evidence.options
        point = evidence.model.operating_point
        matches = Matches(split, evidence.predictions)
        chosen = {
            name: choose(Curve(matches, label), options.goal_of(name))
            for label, name in enumerate(split.classes)
        }
        unknown_scores = evidence.model.folder.manifest.fields.get(UNKNOWN_SCORES, [])
        # Measuring the frames takes a pass of its own, which only these need.
        needs_frames = unknown_scores or Goal.parse(options.goal).for_parts
        frames = evidence.frames_of(evidence.model, split) if needs_frames else None
        parts = detected_parts(split, evidence.predictions, point.rules, frames)
        return calibrate_parts(parts, point, chosen, options, unknown_scores)

    def point_for(self, model: DetectorModel, split: Split) -> OperatingPoint:
        """Return the model's operating point, with a threshold under each of the split's names."""
        own = {name: own_threshold(model, name).value for name in split.classes}
        return replace(model.operating_point, thresholds=own)

    def draw_previews(
        self, split: Split, predictions: Results, manifest: Manifest, folder: Path
    ) -> dict[str, Path]:
        sheet = report.write_previews(split, predictions, manifest.fields["thresholds"], folder)
        return {"samples": sheet}

    def assess(self, evidence: DetectorEvidence) -> Assessment:
        judged = self.judge_parts(evidence)
        results = _analyse(evidence, judged.calibration)
        summary = _summarise(evidence, results)
        sizes = compare_sizes(evidence.split, evidence.predictions, judged.point)
        if sizes:
            summary.tables["measured_over_labelled_size"] = sizes
        has_masks = evidence.model.description.masks
        on_test = None
        previews = []
        if evidence.test:
            (on_test,) = compare_models(Matches(*evidence.test), {})
            values = score_detections(*evidence.test).values
            summary.values.update({f"test_{name}": value for name, value in values.items()})
        if run_dir := evidence.run_dir:
            write_text(run_dir / files.SUSPECTS, "\ufeff" + report.suspects_csv(results))
            write_text(run_dir / files.THRESHOLD_CURVES, report.plot_thresholds(results))
            summary.pictures["thresholds"] = run_dir / files.THRESHOLD_CURVES
            if has_masks:
                previews = sorted((run_dir / files.PREVIEWS).glob("[0-9]*.jpg"))[:_MASK_PREVIEWS]
        ours, *others = results.models
        prompt_check = results.prompt_check
        expected = describe_expected(judged.calibration)
        parts = judged.splits[0].parts
        sections = report.sections(results, parts, judged.point, on_test, sizes, previews, expected)
        assessment = Assessment(
            summary,
            Scores.of(summary).model_copy(update={"estimate": ours.ap, "has_masks": has_masks}),
            objections=list(results.objections(evidence.options)),
            leads={other.name: other.lead for other in others if other.lead},
            findings=results.findings(),
            doubts=list(results.doubts()),
            sections=sections,
            prompt_check=(prompt_check.passed, prompt_check.summary()) if prompt_check else None,
        )
        judged.add_to(assessment, evidence.options, has_good=False)
        return assessment

    def predict_files(
        self, model: DetectorModel, request: PredictRequest, out: TextIO
    ) -> dict[str, Any]:
        if request.format == "verdicts":
            return write_verdicts(model, request, out)
        return FileDetections(model, request).write(out)


DETECTION = DetectionTask()


def _analyse(evidence: DetectorEvidence, calibration: Calibration | None) -> SplitResults:
    split = evidence.split
    thresholds = [
        calibration.thresholds[name] if calibration else own_threshold(evidence.model, name)
        for name in split.classes
    ]
    baselines = {title: Matches(split, theirs) for title, theirs in evidence.baselines.items()}
    prompt_check = _check_prompts(evidence, thresholds) if evidence.model.takes_text else None
    matches = Matches(split, evidence.predictions)
    return SplitResults(split, matches, thresholds, baselines, prompt_check)


def own_threshold(model: DetectorModel, name: str) -> Threshold:
    prompts = choose_classes(model.description, (name,), None, 1)
    is_trained = prompts.classes[0] in model.description.classes
    reason = "It is the model's own." if is_trained else "The default: it was not trained on this."
    return Threshold(prompts.thresholds[0], reason)


def _check_prompts(evidence: DetectorEvidence, thresholds: Sequence[Threshold]) -> PromptCheck:
    """Try the unrelated prompts at the lowest threshold in use. A run keeps their scores."""
    model = evidence.model
    split = evidence.split
    prompts = unrelated_prompts.choose_unrelated(model, evidence.options.unrelated_prompts, split)
    path = evidence.run_dir and evidence.run_dir / files.UNRELATED
    scores = UnrelatedScores.read_or_none(path) if path else None
    if not scores or scores.prompts != prompts:
        scores = unrelated_prompts.score_unrelated(model, prompts, split)
        if path:
            scores.write(path)
    return PromptCheck(scores, min([DEFAULT_THRESHOLD, *(one.value for one in thresholds)]))


def _summarise(evidence: DetectorEvidence, results: SplitResults) -> Summary:
    summary = score_detections(evidence.split, evidence.predictions)
    classes = results.classes
    rows = zip(summary.tables["per_class"], results.curves, results.thresholds, strict=True)
    for row, curve, threshold in rows:
        row |= {"threshold": threshold.value, **curve.at(threshold.value)}
    summary.tables["comparison"] = [model.row() for model in results.models]
    for name in sorted(evidence.options.goals.keys() - set(classes)):
        summary.warnings.append(f"In `goals`: {unknown_name('class', name, classes)}")
    return summary
