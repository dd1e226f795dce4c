"""The stand-in's host half. Its "model" scores 1 once it has been "tuned"."""

import os
import shutil
from pathlib import Path

from coach_pipeline import Model, Params, Recipe, Summary, Task, TrainerImage
from coach_runtime.storage import file_sha256

DATA = "data.json"


class OneFile:
    def __init__(self, path: Path) -> None:
        self._path, self.fingerprint = path, file_sha256(path)

    def files(self) -> list[Path]:
        return []

    def write(self, path: Path) -> None:
        shutil.copyfile(self._path, path)

    def summary(self) -> Summary:
        return Summary({"bytes": self._path.stat().st_size})


class StandInModel(Model):
    def infer(self, request: object, /) -> bool:
        return (self.folder.path / "model.onnx").read_bytes().endswith(b"tuned")


class StandInTask(Task):
    name = "stand-in"

    def read_dataset(self, folder: Path, options: object) -> OneFile:
        return OneFile(folder / DATA)

    def read_splits(self, path: Path) -> dict[str, list[int]]:
        return {"valid": [0]}

    def predict(self, model: StandInModel, split: list[int]) -> list[bool]:
        return [model.infer(example) for example in split]

    def score(self, split: list[int], predictions: list[bool]) -> Summary:
        return Summary({"score": float(all(predictions))})


IMAGE = TrainerImage("stand_in_trainer:none", context=Path(__file__).parent / "image")
STAND_IN = Recipe("stand-in", StandInTask(), Params, IMAGE, StandInModel)


def install(folder: Path) -> None:
    """Registers the recipe for this process's children, as installing a package would."""
    (info := folder / "stand_in-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[coach.recipes]\nstand-in = {__name__}:STAND_IN\n")
    paths = [folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
