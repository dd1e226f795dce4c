"""Detection, as the pipeline sees it."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from coach_pipeline.contract import files
from coach_pipeline.contract.json_files import read_versioned
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.reporting.summary import Parity, Summary
from coach_pipeline.runtime.detector import DetectorModel
from coach_pipeline.runtime.prompts import prompt_texts
from coach_pipeline.tasks.base import Assessment, Evidence, PredictRequest, Task
from coach_pipeline.tasks.detection import assessment, dataset, parity, prelabels, thresholds
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.outputs import FileDetections
from coach_pipeline.tasks.detection.parts import DetectedParts
from coach_pipeline.tasks.detection.predictions import Results, predict_split
from coach_pipeline.tasks.detection.previews import write_previews
from coach_pipeline.tasks.detection.synthetic import write_synthetic_scratches
from coach_pipeline.tasks.options import EvaluationOptions, Goal, RuleSettings
from coach_pipeline.tasks.reference import check_outputs
from coach_pipeline.tasks.sample_images import describe_images, write_profile
from coach_pipeline.tasks.scores import Scores
from coach_pipeline.tasks.verdict_lines import write_verdicts
from coach_pipeline.tasks.verdicts import require_known_classes
from coach_pipeline.vision.average_precision import Matches
from coach_pipeline.vision.labels import LabelledImages, Split
from coach_pipeline.vision.rules import Rules


class DetectionTask(Task):
    name = "detection"
    unit = "images"
    formats = ("coco", "csv", "jsonl", "verdicts")
    demo_name = "synthetic-scratches"

    def read_dataset(self, folder: Path, options: ReadOptions) -> dataset.ImageDataset:
        return dataset.ImageDataset._read(folder, options)

    def check_dataset(self, folder: Path, options: ReadOptions) -> dict[str, Any]:
        return dataset.check(folder, options)

    def problems(self, dataset: dataset.ImageDataset) -> Problems:
        return dataset._problems

    def labelled_images(self, dataset: dataset.ImageDataset) -> LabelledImages:
        return dataset._labels

    def write_demo(self, folder: Path) -> None:
        write_synthetic_scratches(folder, good=8)

    def read_splits(self, path: Path) -> dict[str, Split]:
        splits = LabelledImages.read(path).splits
        return {name: split for name, split in splits.items() if split.samples}

    def split_key(self, split: Split) -> str:
        return split.fingerprint()

    def split_size(self, split: Split) -> int:
        return len(split.samples)

    def describe_data(self, splits: Mapping[str, Split]) -> dict[str, Any]:
        sizes = np.array([(sample.width, sample.height) for sample in splits["train"].samples])
        return {
            "max_detections": max(splits[name].detection_limit for name in ("train", "valid")),
            "image_sizes": [sizes.min(axis=0).tolist(), sizes.max(axis=0).tolist()],
        } | describe_images(splits["train"])

    def write_profile(
        self, model: Callable[[], Any], splits: Mapping[str, Any], path: Path
    ) -> None:
        write_profile(model(), splits, path)

    def check_rules(self, data: dataset.ImageDataset | Split, rules: RuleSettings) -> None:
        require_known_classes(rules, data.classes)

    def predict(self, model: DetectorModel, split: Split) -> Results:
        return predict_split(model.engine, split)

    def predict_unseen(self, model: DetectorModel, split: Split) -> Results:
        return predict_split(model.engine, split, every_class=model.engine.graph.takes_text)

    def score(self, split: Split, predictions: Results) -> Summary:
        return score_detections(split, predictions)

    def check_parity(
        self, run_dir: Path, model: DetectorModel, split: Split, predictions: Callable[[], Results]
    ) -> Parity:
        if not model.engine.graph.takes_text:
            # Before suppression, where the last digit of an overlap can decide which box stays.
            description = model.engine.description
            return check_outputs(
                run_dir, model, split.samples, lambda s: next(description.inputs(s.open()))[1]
            )
        reference = read_versioned(run_dir / files.REFERENCE, 1)
        first = split.model_copy(update={"samples": split.samples[: reference["images"]]})
        ids = {sample.id for sample in first.samples}
        ours = [result for result in predictions() if result["image_id"] in ids]
        return parity.compare(first, reference["results"], ours)

    def choose_thresholds(
        self, split: Split, predictions: Callable[[], Results], options: EvaluationOptions
    ) -> dict[str, float]:
        chosen = thresholds.choose_all(split, Matches(split, predictions()), options)
        if (goal := Goal.parse(options.goal)).for_parts:
            rules = Rules.parse(options.rules.as_fields())
            chosen = DetectedParts(split, predictions(), rules).meeting(goal, chosen)
        return {name: one.value for name, one in zip(split.classes, chosen, strict=True)}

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
        return assessment.assess(evidence)

    def predict_files(
        self, model: DetectorModel, request: PredictRequest, out: TextIO
    ) -> dict[str, Any]:
        if request.format == "verdicts":
            return write_verdicts(model, request, out)
        found = FileDetections(model._stream, request)
        classes = model.engine.encode_prompts(
            prompt_texts(request.prompts or None), None, 1
        ).classes
        found.categories |= {class_.id: class_.name for class_ in classes}
        return found.write(out)

    def prelabel(
        self, model: DetectorModel, request: PredictRequest, names: Sequence[str]
    ) -> tuple[dict[str, Any], list[str]]:
        return prelabels.prelabel(model, request, names)


DETECTION = DetectionTask()
