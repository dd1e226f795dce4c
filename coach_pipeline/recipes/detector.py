"""The host half of any text-prompted detector."""

import json
import os
import time
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import atomically
from coach_pipeline.contract.events import Event
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.contract.params import DetectorParams
from coach_pipeline.datasets.reading import Reading
from coach_pipeline.execution.protocols import TrainerImage
from coach_pipeline.recipes import precisions
from coach_pipeline.reporting.summary import Parity, Summary
from coach_pipeline.runtime.detector import DetectorModel
from coach_pipeline.runtime.engine import Engine
from coach_pipeline.runtime.model_folder import open_model, read_manifest
from coach_pipeline.tasks.detection import parity
from coach_pipeline.tasks.detection.assessing import store_thresholds
from coach_pipeline.tasks.detection.dataset import ImageDataset, check
from coach_pipeline.tasks.detection.json_stream import write_json_list
from coach_pipeline.tasks.detection.metrics import score_detections
from coach_pipeline.tasks.detection.previews import draw_preview
from coach_pipeline.tasks.detection.scoring import detect, results_of
from coach_pipeline.tasks.detection.synthetic import write_synthetic_scratches
from coach_pipeline.tasks.options import AssessmentOptions
from coach_pipeline.vision.drawing import contact_sheet
from coach_pipeline.vision.labels import LabelledImages

_PREVIEWS, _PREVIEWS_ON_SHEET = 12, 4


@dataclass(frozen=True)
class DetectorRecipe:
    name: str
    params_type: type[DetectorParams]
    image: TrainerImage
    base_model: str
    # For pre-labelling with the base weights, untuned.
    zero_shot_params: Mapping[str, Any] = field(default_factory=dict, hash=False)
    zero_shot_threshold: float = 0.5
    demo_name = "synthetic-scratches"

    def read_dataset(self, folder: Path) -> ImageDataset:
        return ImageDataset.validate(folder)

    def read_images(self, folder: Path, how: Reading) -> ImageDataset:
        return ImageDataset._read(folder, how)

    def check_images(self, folder: Path, how: Reading) -> dict[str, Any]:
        return check(folder, how)

    def write_demo(self, folder: Path) -> None:
        write_synthetic_scratches(folder)

    def load(
        self, model_dir: str | os.PathLike[str], *, device: str = "auto", precision: str = "auto"
    ) -> DetectorModel:
        """Check the model's files. ONNX Runtime opens them at the first inference."""
        return DetectorModel(
            Engine(*open_model(model_dir, self.name), device, precision, for_batches=False)
        )

    def engine(
        self, model_dir: str | os.PathLike[str], device: str, precision: str = "auto"
    ) -> Engine:
        return Engine(*open_model(model_dir, self.name), device, precision)

    def check_parity(self, run_dir: Path, manifest: dict[str, Any], device: str) -> Parity:
        reference = json.loads((run_dir / files.REFERENCE).read_bytes())
        dataset = LabelledImages.read(run_dir / files.DATASET)
        valid = dataset.splits["valid"]
        valid.samples = valid.samples[: reference["images"]]
        engine = Engine(run_dir, Manifest(**manifest), device, "fp32")
        results = results_of(detect(engine, dataset.classes, valid))
        return parity.compare(valid, reference["results"], results)

    def choose_precisions(
        self, run_dir: Path, manifest: Manifest, device: str
    ) -> Generator[Event, None, Manifest]:
        return precisions.choose_precisions(run_dir, manifest, device)

    def predict_validation(self, run_dir: Path, device: str) -> Summary:
        engine = self.engine(run_dir, device)
        dataset = LabelledImages.read(run_dir / files.DATASET)
        samples = dataset.splits["valid"].samples
        shown = {s.id for s in samples[:: max(len(samples) // _PREVIEWS, 1)][:_PREVIEWS]}
        to_draw = []

        def results() -> Iterator[dict[str, Any]]:
            for sample, found in detect(engine, dataset.classes, dataset.splits["valid"]):
                if sample.id in shown:
                    to_draw.append((sample, found))
                yield from found.to_coco(sample.id)

        session = engine.session  # Opened before the clock starts.
        began = time.perf_counter()
        with atomically(run_dir / files.PREDICTIONS) as partial, partial.open("w") as file:
            write_json_list(file, results())
        seconds = time.perf_counter() - began

        previews = run_dir / files.PREVIEWS
        previews.mkdir(exist_ok=True)
        pictures = [draw_preview(*pair, engine.description.thresholds) for pair in to_draw]
        named = {f"{number:02}.jpg": picture for number, picture in enumerate(pictures, start=1)}
        named["sheet.jpg"] = contact_sheet(pictures[:_PREVIEWS_ON_SHEET], columns=2, side=400)
        for name, picture in named.items():
            with atomically(previews / name) as partial:
                picture.save(partial, "JPEG", quality=75)
        return Summary(
            {
                "provider": session.provider,
                "provider_reason": session.reason,
                "precision": engine.precision,
                "images": len(samples),
                "images_per_second": len(samples) / seconds,
                "predictions": run_dir / files.PREDICTIONS,
                "previews": previews,
            },
            pictures={"samples": previews / "sheet.jpg"},
            warnings=[session.reason] if session.fell_back else [],
        )

    def evaluate(self, run_dir: Path) -> Summary:
        dataset = LabelledImages.read(run_dir / files.DATASET)
        results = json.loads((run_dir / files.PREDICTIONS).read_bytes())
        with_masks = read_manifest(run_dir).model_dump()["masks"]
        return score_detections(dataset.classes, dataset.splits["valid"], results, with_masks)

    def choose_thresholds(self, run_dir: Path, device: str) -> None:
        if not (run_dir / files.PREDICTIONS).exists():
            self.predict_validation(run_dir, device)
        store_thresholds(run_dir, AssessmentOptions())

    def untuned_key(self, manifest: Manifest) -> object:
        return manifest.model_dump()["preprocessing"]

    def validation_key(self, run_dir: Path) -> object:
        dataset = LabelledImages.read(run_dir / files.DATASET)
        return dataset.splits["valid"].fingerprint(dataset.classes)
