"""Recipes written before there were tasks: one object that is Trainable and Inferable."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TextIO, runtime_checkable

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import InputError, ModelError
from coach_pipeline.contract.hashes import file_sha256
from coach_pipeline.contract.json_files import read_json, write_json
from coach_pipeline.contract.params import BaseParams
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.recipes.base import AnyRecipe, Recipe, TrainerImage
from coach_pipeline.reporting.summary import Parity, Summary
from coach_pipeline.runtime.model import Model
from coach_pipeline.runtime.prompts import ImagePrompt
from coach_pipeline.tasks.base import Dataset, PredictRequest, Task, Timed
from coach_pipeline.tasks.detection.outputs import FileDetections
from coach_pipeline.vision.detections import Detections


class Trainable(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def params_type(self) -> type[BaseParams]: ...

    @property
    def image(self) -> TrainerImage: ...

    @property
    def base_model(self) -> str | None: ...

    def read_dataset(self, folder: Path) -> Dataset: ...

    def check_parity(self, run_dir: Path, manifest: dict[str, Any], device: str) -> Parity: ...


class Inferable(Protocol):
    def load(self, model_dir: str | os.PathLike[str], *, device: str = "auto") -> Any: ...

    def predict_validation(self, run_dir: Path, device: str) -> Summary: ...

    def evaluate(self, run_dir: Path) -> Summary: ...


@runtime_checkable
class LegacyRecipe(Trainable, Inferable, Protocol):
    pass


def as_recipe(given: Trainable) -> AnyRecipe:
    if isinstance(given, Recipe):
        return given
    task = _FolderTask(given)
    return Recipe(
        given.name, task, given.params_type, given.image, _Unopened, base_model=given.base_model
    )


class _Unopened(Model):
    """The recipe opens its graph itself."""

    provider = precision = "the recipe's own"

    def infer(self, request: Any, /) -> Any:
        raise NotImplementedError


class _FolderTask(Task):
    """Its methods take a run's folder, so a split here is the folder that holds dataset.json."""

    def __init__(self, recipe: Any) -> None:
        self._recipe, self.name = recipe, recipe.name
        self.demo_name = getattr(recipe, "demo_name", None)
        if not hasattr(recipe, "predict_files"):
            self.formats = ("coco", "csv", "jsonl")

    def read_dataset(self, folder: Path, options: ReadOptions) -> Any:
        if hasattr(self._recipe, "read_images"):
            return self._recipe.read_images(folder, options)
        return self._recipe.read_dataset(folder)

    def check_dataset(self, folder: Path, options: ReadOptions) -> Any:
        if hasattr(self._recipe, "check_images"):
            return self._recipe.check_images(folder, options)
        if hasattr(self._recipe, "check_dataset"):
            return self._recipe.check_dataset(folder)
        return super().check_dataset(folder, options)

    def write_demo(self, folder: Path) -> None:
        self._recipe.write_demo(folder)

    def read_splits(self, path: Path) -> dict[str, Path]:
        return {"valid": path.parent}

    def split_key(self, split: Path) -> str:
        return f"{split} {file_sha256(split / files.DATASET)}"

    def check_parity(
        self, run_dir: Path, model: Model, split: Path, predictions: Callable[[], Any]
    ) -> Any:
        return self._recipe.check_parity(run_dir, model.manifest, model.sessions.device)

    def predict(self, model: Model, split: Path) -> Any:
        return self.predict_timed(model, split)[0]

    def predict_timed(self, model: Model, split: Path, is_unseen: bool = False) -> Timed:
        folder = model.sessions.folder
        with TemporaryDirectory() as scratch:
            place = split if folder.path == split else Path(scratch)
            if place != split:
                # Copies, since ONNX Runtime refuses weights that are links.
                for name in folder.manifest.runtime_hashes:
                    (place / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(folder.path / name, place / name)
                shutil.copyfile(split / files.DATASET, place / files.DATASET)
                folder.manifest.write(place)
            summary = self._recipe.predict_validation(place, model.sessions.device)
            return read_json(place / files.PREDICTIONS), summary.values

    def score(self, split: Path, predictions: Any) -> Any:
        with _holding(split, predictions) as place:
            return self._recipe.evaluate(place)

    def predict_files(self, model: Model, request: PredictRequest, out: TextIO) -> dict[str, Any]:
        path, device = model.sessions.folder.path, model.sessions.device
        if hasattr(self._recipe, "predict_files"):
            request.require_plain(self.name)
            return {"answers": self._recipe.predict_files(path, request.paths, out, device)}
        loaded = self._recipe.load(path, device=device)

        def infer(asked: ImagePrompt) -> Detections | InputError:
            try:
                found = loaded.infer(replace(asked, max_detections=asked.max_detections or 100))
            except InputError as error:
                return error
            if not isinstance(found, Detections):
                raise ModelError("This model's results are not detections. Call it from Python.")
            return found

        return FileDetections(lambda requests: map(infer, requests), request).write(out)


@contextmanager
def _holding(folder: Path, predictions: Any) -> Iterator[Path]:
    """The folder if those are its predictions, or else one like it with them in their place."""
    own = folder / files.PREDICTIONS
    if own.exists() and read_json(own) == predictions:
        yield folder
        return
    with TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path.name in (files.DATASET, files.MANIFEST, files.JOB):
                shutil.copyfile(path, Path(scratch, path.name))
        write_json(Path(scratch, own.name), predictions)
        yield Path(scratch)
