"""The host half: the model, the task that scores it, and the recipe that joins them."""

from pathlib import Path
from typing import Any

import numpy as np

from coach_pipeline import Model, Recipe, Summary, Task, TrainerImage
from coach_sorter.dataset import ClassFolders, read_thumbnail
from coach_sorter.image.sorter_params import SorterParams


class SorterModel(Model):
    def probabilities(self, pixels: list[Any]) -> Any:
        return self.run({"pixels": np.array([pixels], np.float32)})["probabilities"][0].tolist()

    def infer(self, image: Path) -> dict[str, float]:
        found = self.probabilities(read_thumbnail(image))
        return dict(zip(self.manifest["classes"], found, strict=True))


class Sorting(Task):
    name = "sorting"

    def read_dataset(self, folder: Path, options: object) -> ClassFolders:
        return ClassFolders(folder)

    def predict(self, model: SorterModel, split: list[dict[str, Any]]) -> list[list[float]]:
        return [model.probabilities(example["pixels"]) for example in split]

    def score(self, split: list[dict[str, Any]], predictions: list[list[float]]) -> Summary:
        is_right = np.argmax(predictions, axis=1) == [example["label"] for example in split]
        return Summary({"accuracy": float(is_right.mean())})


IMAGE = TrainerImage("sorter_trainer:SorterTrainer", context=Path(__file__).parent / "image")
SORTER = Recipe("sorter", Sorting(), SorterParams, IMAGE, SorterModel)
