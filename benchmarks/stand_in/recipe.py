"""The stand-in's host half. Its "model" scores 1 once it has been "tuned"."""

import os
import shutil
from pathlib import Path
from typing import Any

from coach_pipeline import Params, Parity, Summary, TrainerImage
from coach_pipeline.contract.hashes import file_sha256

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


class StandIn:
    name = "stand-in"
    params_type = Params
    image = TrainerImage("stand_in_trainer:none", context=Path(__file__).parent / "image")
    base_model = None

    def read_dataset(self, folder: Path) -> OneFile:
        return OneFile(folder / DATA)

    def check_parity(self, run_dir: Path, manifest: dict[str, Any], device: str) -> Parity:
        return Parity({}, [])

    def load(self, model_dir: str | os.PathLike[str], *, device: str = "auto") -> bytes:
        return Path(model_dir, "model.onnx").read_bytes()

    def predict_validation(self, run_dir: Path, device: str) -> Summary:
        (run_dir / "predictions.json").write_text("1" if self.load(run_dir) else "0")
        return Summary()

    def evaluate(self, run_dir: Path) -> Summary:
        return Summary({"score": float((run_dir / "predictions.json").read_text())})


STAND_IN = StandIn()


def install(folder: Path) -> None:
    """Registers the recipe for this process's children, as installing a package would."""
    (info := folder / "stand_in-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: stand-in\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[coach.recipes]\nstand-in = {__name__}:STAND_IN\n")
    paths = [folder, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
