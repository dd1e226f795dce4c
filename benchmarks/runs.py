"""Whole runs of `coach train` on the shared datasets, each from an empty cache, and kept."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.figures import Workplace, read_json
from benchmarks.measure import coach, measured


@dataclass(frozen=True)
class Trained:
    home: Path
    name: str
    result: dict[str, Any]  # What `coach train --json` printed, with `peak_gb`.

    @property
    def run(self) -> Path:
        return Path(self.result["run_dir"])

    @property
    def cost(self) -> str:
        outcome = "promoted" if self.result["promoted"] else "refused"
        minutes, peak = self.result["seconds"] / 60, self.result["peak_gb"]
        return f"{minutes:.1f} min, peak {peak:.1f} GB, {outcome}"

    def exported_mb(self) -> float:
        shutil.rmtree(out := self.home / "exported", ignore_errors=True)
        with mock.patch.dict(os.environ, COACH_HOME=str(self.home)):
            if not self.result["promoted"]:
                coach("models", "promote", self.name, self.run.name, "--force")
            coach("models", "export", self.name, "--out", out)
        return sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) / 1e6


def shared(place: Workplace, name: str) -> Path:
    """The shared datasets lie beside the one that `make bench` was given."""
    return place.dataset.parent / name


def trained(place: Workplace, dataset: Path, model: str, *settings: str) -> Trained:
    home = place.folder / "homes" / "-".join([dataset.name, model, *settings])
    if not (kept := home / "result.json").exists():
        shutil.rmtree(home, ignore_errors=True)
        options = [f"--set={setting}" for setting in ("runner=podman", *settings)]
        with mock.patch.dict(os.environ, COACH_HOME=str(home)), measured() as cost:
            result = coach("train", dataset, f"--model={model}", *options)
        kept.write_text(json.dumps(result | {"peak_gb": cost.peak_gb}))
    return Trained(home, dataset.name, read_json(kept))
