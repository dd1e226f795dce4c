"""Detection, as the pipeline sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from coach_pipeline.contract.average_precision import Matches
from coach_pipeline.contract.labels import LabelledImages, Sample, Split
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.summary import Parity, Summary
from coach_pipeline.tasks.base import Assessment, Evidence, PredictRequest
from coach_pipeline.tasks.detection import assessment, dataset, parity, prelabels, thresholds
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.outputs import FileDetections
from coach_pipeline.tasks.detection.parts import calibrate_parts, detected_parts
from coach_pipeline.tasks.detection.predictions import Results, predict_split
from coach_pipeline.tasks.detection.previews import write_previews
from coach_pipeline.tasks.detection.synthetic import write_synthetic_scratches
from coach_pipeline.tasks.image_task import ImageTask, frames_of
from coach_pipeline.tasks.labelled_parts import LabelledParts
from coach_pipeline.tasks.options import Goal, RuleSettings
from coach_pipeline.tasks.reference import check_outputs
from coach_pipeline.tasks.scores import Scores
from coach_pipeline.tasks.thresholds import Calibration
from coach_pipeline.tasks.verdict_lines import write_verdicts
from coach_pipeline.tasks.verdicts import require_known_classes
from coach_runtime import files
from coach_runtime.models.detector import DetectorModel
from coach_runtime.models.manifest import Manifest
from coach_runtime.models.prompts import prompt_texts
from coach_runtime.storage import read_versioned
from coach_runtime.verdicts.operating_point import OperatingPoint


class DetectionTask(ImageTask):
    name = "detection"
    formats = ("coco", "csv", "jsonl", "verdicts")
    demo_name = "synthetic-scratches"

    def read_dataset(self, folder: Path, options: ReadOptions) -> dataset.ImageDataset:
        return dataset.ImageDataset.read(folder, options)

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        return dataset.check(folder, options)

    def problems(self, dataset: dataset.ImageDataset) -> Problems:
        return dataset.problems

    def labelled_images(self, dataset: dataset.ImageDataset) -> LabelledImages:
        return dataset.labels

    def write_demo(self, folder: Path) -> None:
        write_synthetic_scratches(folder, good=8)

    def read_splits(self, path: Path) -> dict[str, Split]:
        splits = LabelledImages.read(path).splits
        return {name: split for name, split in splits.items() if split.samples}

    def describe_data(self, splits: Mapping[str, Split]) -> dict[str, Any]:
        sizes = np.array([(sample.width, sample.height) for sample in splits["train"].samples])
        return {
            "max_detections": max(splits[name].detection_limit for name in ("train", "valid")),
            "image_sizes": [sizes.min(axis=0).tolist(), sizes.max(axis=0).tolist()],
        } | super().describe_data(splits)

    def check_rules(self, data: dataset.ImageDataset | Split, rules: RuleSettings) -> None:
        require_known_classes(rules, data.classes)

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
            description = model.description
            return check_outputs(
                run_dir, model, split.samples, lambda s: next(description.inputs(s.open()))[1]
            )
        reference = read_versioned(run_dir / files.REFERENCE, 1)
        first = split.model_copy(update={"samples": split.samples[: reference["images"]]})
        ids = {sample.id for sample in first.samples}
        ours = [result for result in predictions() if result["image_id"] in ids]
        return parity.compare(first, reference["results"], ours)

    def parts(self, model: DetectorModel, split: Split, predictions: Results) -> LabelledParts:
        rules = model.operating_point.rules
        return detected_parts(split, predictions, rules, frames_of(model, split))

    def shows_no_defect(self, split: Split, sample: Sample) -> bool:
        return not sample.annotations

    def calibrate(self, evidence: Evidence) -> Calibration:
        model, split, options = evidence.model, evidence.split, evidence.options
        chosen = thresholds.choose_all(split, Matches(split, evidence.predictions), options)
        point = model.operating_point
        # Measuring the frames takes a pass of its own, and only a goal for parts needs them.
        frames = frames_of(model, split) if Goal.parse(options.goal).for_parts else None
        parts = detected_parts(split, evidence.predictions, point.rules, frames)
        return calibrate_parts(parts, point, dict(zip(split.classes, chosen, strict=True)), options)

    def point_for(self, model: DetectorModel, split: Split) -> OperatingPoint:
        """Return the model's operating point, with a threshold under each of the split's names."""
        own = {name: assessment.own_threshold(model, name).value for name in split.classes}
        return replace(model.operating_point, thresholds=own)

    def draw_previews(
        self, split: Split, predictions: Results, manifest: Manifest, folder: Path
    ) -> dict[str, Path]:
        return {
            "samples": write_previews(split, predictions, manifest.fields["thresholds"], folder)
        }

    def gate_scores(self, split: Split, predictions: Results, manifest: Manifest) -> Scores:
        scores = super().gate_scores(split, predictions, manifest)
        return scores.model_copy(update={"has_masks": manifest.fields["masks"]})

    def assess(self, evidence: Evidence) -> Assessment:
        calibration = self.calibrate(evidence) if evidence.run_dir else None
        parts = self.parts(evidence.model, evidence.split, evidence.predictions)
        parts = parts.without(calibration.look_faulty if calibration else ())
        assessed = assessment.assess(
            evidence, parts, self.point_for(evidence.model, evidence.split), calibration
        )
        self.add_verdicts(assessed, evidence, calibration, knows_good_parts=False)
        return assessed

    def predict_files(
        self, model: DetectorModel, request: PredictRequest, out: TextIO
    ) -> dict[str, Any]:
        if request.format == "verdicts":
            return write_verdicts(model, request, out)
        found = FileDetections(model.stream, request)
        classes = model.encode_prompts(prompt_texts(request.prompts or None), None, 1).classes
        found.categories |= {class_.id: class_.name for class_ in classes}
        return found.write(out)

    def prelabel(
        self, model: DetectorModel, request: PredictRequest, names: Sequence[str]
    ) -> tuple[dict[str, Any], list[str]]:
        return prelabels.prelabel(model, request, names)


DETECTION = DetectionTask()
