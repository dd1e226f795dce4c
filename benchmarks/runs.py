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

SERVED_SET = "crack-seg"
_SHORT_FILES = 8  # Of each folder.
_SHORT = "num_epochs=1 epoch_size=16 image_size=96 processes=1 min_score=0 allow=missed_class"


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
    whole, sample = place.dataset.parent / name, place.folder / "samples" / name
    if place.is_short and not sample.exists():
        for folder in (path for path in whole.rglob("*") if path.is_dir()):
            (sample / folder.relative_to(whole)).mkdir(parents=True)
            for file in sorted(filter(Path.is_file, folder.iterdir()))[:_SHORT_FILES]:
                (sample / file.relative_to(whole)).symlink_to(file)
        for file in filter(Path.is_file, whole.iterdir()):
            (sample / file.name).symlink_to(file)
    return sample if place.is_short else whole


def trained(place: Workplace, dataset: Path, model: str, *settings: str) -> Trained:
    settings = (*settings, *_SHORT.split()) if place.is_short else settings
    home = place.folder / "homes" / "-".join([dataset.name, model, *settings])
    if not (kept := home / "result.json").exists():
        shutil.rmtree(home, ignore_errors=True)
        options = [f"--set={setting}" for setting in ("runner=podman", *settings)]
        with mock.patch.dict(os.environ, COACH_HOME=str(home)), measured() as cost:
            result = coach("train", dataset, f"--model={model}", *options)
        kept.write_text(json.dumps(result | {"peak_gb": cost.peak_gb}))
    return Trained(home, dataset.name, read_json(kept))
