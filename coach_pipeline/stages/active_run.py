"""A run with all that its stages share, so that nothing is read, loaded or inferred twice."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from coach_pipeline.contract.events import Listener
from coach_pipeline.contract.labels import Split
from coach_pipeline.home.gate import GateRules
from coach_pipeline.home.registry import Registry
from coach_pipeline.recipes.base import AnyRecipe
from coach_pipeline.tasks.base import Task, predict_timed, split_key
from coach_pipeline.tasks.labelled_parts import MeasuredFrame, measure_frames
from coach_pipeline.training import sources
from coach_pipeline.training.context import RunContext, cache_folder
from coach_pipeline.training.device_queue import acquire_device
from coach_pipeline.training.run_folder import Run
from coach_pipeline.training.runners import DefaultRunner, Runner
from coach_runtime import files
from coach_runtime.errors import DamagedFile
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.image_model import ImageModel
from coach_runtime.models.manifest import Manifest
from coach_runtime.models.model import Model
from coach_runtime.storage import file_sha256, json_sha256, write_json
from coach_runtime.stored import Stored
from coach_runtime.verdicts.operating_point import UNKNOWN_THRESHOLD, Prediction
from coach_runtime.verdicts.rules import IMAGES

_AFTER_PREDICTION = (
    *("thresholds", UNKNOWN_THRESHOLD, "precisions", "rules", "goals"),
    *("frame_limits", "frame_ranges", IMAGES),
)


def code_key(*classes: type) -> str:
    """Return a hash of all the code that turns an image into a stored prediction.

    The classes may be another package's, so their own files count too.
    """
    import onnxruntime

    theirs = [file_sha256(Path(inspect.getfile(one))) for one in classes]
    libraries = [library.__version__ for library in (onnxruntime, PIL, np)]
    return json_sha256([_own_code(), theirs, libraries])


@cache
def _own_code() -> list[str]:
    paths = sources.package_files("coach_runtime", "coach_pipeline/tasks").values()
    return [file_sha256(path) for path in paths]


class Predicted(Stored):
    """One model's predictions for one split."""

    predictions: Any
    speed: dict[str, Any]
    sha256: str


@dataclass
class ActiveRun:
    run: Run
    recipe: AnyRecipe
    context: RunContext
    rules: GateRules
    registry: Registry | None
    name: str
    emit: Listener
    stop: threading.Event | None = None
    runner: Runner = field(default_factory=DefaultRunner)
    compares: bool = True  # Whether evaluation sets the untuned and the current model beside it.
    goals_in_files: dict[str, Any] = field(default_factory=dict)  # What coach.yaml alone says.
    # The export stage sets these. A model that was loaded for it serves the later stages too.
    manifest: Manifest | None = None
    model: Model | None = None
    is_calibrated: bool = False
    # Each graph's predictions for valid, by provider and precision.
    seen_by_graph: dict[tuple[str, str], Sequence[Prediction]] = field(default_factory=dict)
    _is_working: bool = False

    @property
    def task(self) -> Task:
        return self.recipe.task

    def path(self, name: str) -> Path:
        return self.run.folder / name

    @contextmanager
    def working_on(self, stage: str) -> Iterator[None]:
        """Hold the device and the folder. A stage may call an earlier one."""
        if self._is_working:
            yield
            return
        purpose = f"{stage} for {self.name}"
        with acquire_device(self.context, purpose, self.emit, self.stop), self.run.locked():
            self._is_working = True
            try:
                yield
            finally:
                self._is_working = False

    @cached_property
    def splits(self) -> Mapping[str, Any]:
        path = self.path(files.DATASET)
        sha256 = self.run.job().dataset_sha256
        if sha256 and path.exists() and file_sha256(path) != sha256:
            raise DamagedFile(path, f"it is not what {files.JOB} describes", "Train again.")
        splits = self.task.read_splits(path)
        if "valid" not in splits:
            raise DamagedFile(path, "it has no valid split", "Train again.")
        return splits

    def load(
        self, recipe: AnyRecipe, folder: ModelFolder, precision: str = "auto", device: str = ""
    ) -> Model:
        """Open a model. A GPU may have room for only one, so there the run's own is dropped."""
        model: Model = recipe.model_type.open(
            folder,
            device or self.context.device,
            precision,
            gpus=self.context.gpus,
            for_batches=True,
        )
        if not model.is_on_cpu:
            self.model = None
        return model

    def adopt(self, manifest: Manifest) -> None:
        """Take on other thresholds or rules. The graph that is loaded stays so."""
        self.manifest = manifest
        if isinstance(self.model, ImageModel):
            self.model = self.model.with_manifest(manifest)

    def own_model(self) -> Model:
        assert self.manifest, "the export stage comes first"
        self.model = self.model or self.load(
            self.recipe, ModelFolder(self.run.folder, self.manifest)
        )
        return self.model

    def predict(self, task: Task, model: Model, split: Any) -> Predicted:
        """Predict a split, or find its predictions in the cache, which all runs share."""
        return self._cached("predictions", task.predict, task, model, split)

    def frames_of(self, model: ImageModel, split: Split) -> list[MeasuredFrame]:
        """Measure a split's frames, or find them in the cache, beside its predictions."""

        def measure(model: ImageModel, split: Split) -> list[dict[str, Any]]:
            return [frame.as_json() for frame in measure_frames(model, split)]

        kept = self._cached("frames", measure, self.task, model, split)
        return list(map(MeasuredFrame.from_json, kept.predictions))

    def _cached(
        self, kind: str, work: Callable[[Any, Any], Any], task: Task, model: Model, split: Any
    ) -> Predicted:
        manifest = model.folder.manifest
        unused = set(files.GRAPHS.values()) - {files.GRAPHS.get(model.precision, files.ONNX)}
        unused.add(files.PROFILE)
        key = [
            {name: h for name, h in manifest.runtime_hashes.items() if name not in unused},
            {k: v for k, v in manifest.fields.items() if k not in _AFTER_PREDICTION},
            code_key(type(task), type(model)),
            [kind, manifest.recipe, model.provider, split_key(split)],
        ]
        path = cache_folder(self.context) / "predictions" / f"{json_sha256(key)[:16]}.json"
        kept = Predicted.read_or_none(path)
        if not (kept and kept.sha256 == json_sha256(kept.predictions)):
            predictions, speed = predict_timed(work, model, split, task.unit)
            kept = Predicted(predictions=predictions, speed=speed, sha256=json_sha256(predictions))
            path.parent.mkdir(parents=True, exist_ok=True)
            write_json(path, vars(kept))
        return kept
