"""A candidate against its golden samples, and the copies of them that its version carries."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from coach_pipeline.home.gate import GateRules
from coach_pipeline.home.registry import Registry
from coach_pipeline.tasks.scores import Objection
from coach_runtime import files
from coach_runtime.errors import InputError
from coach_runtime.models.golden import GoldenSample, describe, misjudged, read_samples
from coach_runtime.models.image_model import ImageModel
from coach_runtime.station.golden_folders import announced_golden_folders
from coach_runtime.storage import file_sha256, remove

_ADVICE = "Add images like those to the dataset, or remove a golden sample that is wrong."


def golden_folders(rules: GateRules, registry: Registry | None) -> list[Path]:
    """Return the dataset's own folder, and those that the home's stations name for it."""
    folders = [Path(rules.golden)] if rules.golden else []
    if registry:
        folders += announced_golden_folders(registry.folder.parents[1], registry.folder.name)
    return list(dict.fromkeys(folders))


def golden_key(folders: Sequence[Path]) -> list[object]:
    """Return what changes whenever a sample does."""
    try:
        return [(str(path), is_good, file_sha256(path)) for path, is_good in _samples(folders)]
    except (InputError, OSError) as error:
        return [str(error)]


def check_golden(model: ImageModel, folders: Sequence[Path], into: Path) -> list[Objection]:
    """Judge the folders' samples. Those that it gets right are copied to the model's folder."""
    remove(into / files.GOLDEN)
    try:
        samples = _samples(folders)
    except (InputError, OSError) as error:
        return [Objection("Its golden samples cannot be read.", str(error))]
    return carry_golden(model, samples, into)


def carry_golden(model: ImageModel, samples: Sequence[GoldenSample], into: Path) -> list[Objection]:
    """Copy those that it gets right, so that a version which is forced through can still serve."""
    wrong = misjudged(model, samples)
    for sample in (sample for sample in samples if sample not in wrong):
        kind = into / files.GOLDEN / ("good" if sample.is_good else "faulty")
        kind.mkdir(parents=True, exist_ok=True)
        name = f"{file_sha256(sample.path)[:16]}{sample.path.suffix.lower()}"
        shutil.copyfile(sample.path, kind / name)
    return [Objection(describe(wrong), _ADVICE)] if wrong else []


def _samples(folders: Sequence[Path]) -> list[GoldenSample]:
    return [sample for folder in folders for sample in read_samples(folder)]
