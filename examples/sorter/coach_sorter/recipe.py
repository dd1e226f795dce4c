"""The host half: Trainable and Inferable."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from coach_pipeline import Detections, ImagePrompt, Parity, SetupError, Summary, TrainerImage
from coach_sorter.dataset import ClassFolders, read_thumbnail
from coach_sorter.image.sorter_params import SorterParams


class SorterModel:
    def __init__(self, folder: Path, classes: list[str], device: str) -> None:
        import onnxruntime

        if device == "cuda":
            raise SetupError("The sorter runs only on the CPU. Set device to auto or cpu.")
        self.classes = classes
        self.session = onnxruntime.InferenceSession(
            folder / "model.onnx", providers=["CPUExecutionProvider"]
        )

    def scores(self, pixels: list[Any]) -> np.typing.NDArray[np.float32]:
        return np.asarray(self.session.run(None, {"pixels": np.array([pixels], np.float32)})[0][0])

    def infer(self, request: ImagePrompt) -> Detections:
        """The image's class, as one box around all of it."""
        pixels, size = read_thumbnail(request.image)
        scores = self.scores(pixels)
        best = int(scores.argmax())
        box = np.array([[0, 0, *size]], np.float32)
        return Detections(box, scores[[best]], np.array([self.classes[best]]), (best,), size)


def _read(path: Path) -> Any:
    return json.loads(path.read_text())


class Sorter:
    name = "sorter"
    params_type = SorterParams
    image = TrainerImage("sorter_trainer:SorterTrainer", context=Path(__file__).parent / "image")
    base_model = None

    def read_dataset(self, folder: Path) -> ClassFolders:
        return ClassFolders(folder)

    def check_parity(self, run_dir: Path, manifest: dict[str, Any], device: str) -> Parity:
        first = _read(run_dir / "dataset.json")["valid"][0]
        scores = SorterModel(run_dir, manifest["classes"], device).scores(first["pixels"])
        difference = float(abs(scores - manifest["first_scores"]).max())
        faults = [] if difference < 1e-3 else [f"scores differ by {difference:.2g}"]
        return Parity({"score_difference": difference}, faults)

    def load(self, model_dir: str | os.PathLike[str], *, device: str = "auto") -> SorterModel:
        return SorterModel(Path(model_dir), _read(Path(model_dir, "model.json"))["classes"], device)

    def predict_validation(self, run_dir: Path, device: str) -> Summary:
        model = self.load(run_dir, device=device)
        valid = _read(run_dir / "dataset.json")["valid"]
        labels = [int(model.scores(example["pixels"]).argmax()) for example in valid]
        (run_dir / "predictions.json").write_text(json.dumps(labels))
        return Summary({"images": len(labels)})

    def evaluate(self, run_dir: Path) -> Summary:
        truth = [example["label"] for example in _read(run_dir / "dataset.json")["valid"]]
        return Summary(
            {"accuracy": float(np.equal(truth, _read(run_dir / "predictions.json")).mean())}
        )


SORTER = Sorter()
