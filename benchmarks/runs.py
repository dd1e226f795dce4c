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
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.stages.calibration import shows_no_defect
from coach_runtime import files

SERVED_SET = "crack-seg"
GOOD_PART_SETS = ("visa-fryum", "aliens", "magnetic-tile-ad", "ball-screw-ad")
_RESULT = "result.json"
_SHORT_FILES = 8  # Of each folder.
_SHORT = "num_epochs=1 epoch_size=16 image_size=96 processes=1 min_score=0 allow=missed_class"


@dataclass(frozen=True)
class HeldOut:
    good: list[Path]
    faulty: list[Path]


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

    @property
    def figures(self) -> str:
        """Its AUROC and its two rates on test."""
        rates = describe_rates(self.result["escapes"], self.result["false_rejects"])
        return f"AUROC {self.result['metrics']['test_auroc']:.3f}, {rates}"

    def test_parts(self) -> HeldOut:
        return self._parts("test")

    def good_images(self) -> list[Path]:
        """Return those that it was trained on, or chose its threshold by."""
        return [*self._parts("train").good, *self._parts("valid").good]

    def _parts(self, name: str) -> HeldOut:
        task = find_recipe(self.result["model"]).task
        split = task.read_splits(self.run / files.DATASET)[name]
        parts = HeldOut([], [])
        for sample in split.samples:
            kind = parts.good if shows_no_defect(split, sample) else parts.faulty
            kind.append(Path(sample.path))
        return parts

    def exported_mb(self) -> float:
        shutil.rmtree(out := self.home / "exported", ignore_errors=True)
        with mock.patch.dict(os.environ, COACH_HOME=str(self.home)):
            if not self.result["promoted"]:
                coach("models", "promote", self.name, self.run.name, "--force")
            coach("models", "export", self.name, "--out", out)
        return sum(path.stat().st_size for path in out.rglob("*") if path.is_file()) / 1e6


def describe_rates(escapes: float, false_rejects: float) -> str:
    return f"escapes {escapes:.1%}, false rejects {false_rejects:.1%}"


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
    if not (home / _RESULT).exists():
        shutil.rmtree(home, ignore_errors=True)
    return train_in(home, dataset, model, *settings)


def train_in(home: Path, dataset: Path, model: str, *settings: str) -> Trained:
    kept = home / _RESULT
    if not kept.exists():
        options = [f"--set={setting}" for setting in ("runner=podman", *settings)]
        with mock.patch.dict(os.environ, COACH_HOME=str(home)), measured() as cost:
            result = coach("train", dataset, f"--model={model}", *options)
        kept.write_text(json.dumps(result | {"peak_gb": cost.peak_gb}))
    return Trained(home, dataset.name, read_json(kept))
