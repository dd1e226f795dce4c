"""Golden samples: images of known good and faulty parts, which a model must all judge rightly."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from coach_runtime import files
from coach_runtime.clutter import is_clutter_file, is_clutter_folder
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import IMAGE_SUFFIXES
from coach_runtime.models.folder import ModelFolder
from coach_runtime.models.image_model import ImageModel
from coach_runtime.verdicts.results import Verdict

MAX_SAMPLES = 500
_GOOD = ("good", "ok")
_LAYOUT = "Put good parts in good/, and faulty ones in any other folders beside it."
_OUTCOMES = {"ok": "passes", "nok": "is rejected", "error": "gets error"}
_NAMED = 3


class GoldenSample(NamedTuple):
    path: Path
    is_good: bool


def read_samples(folder: Path) -> list[GoldenSample]:
    """List a folder's samples. Raise InputError unless it has both kinds, and nothing else."""
    if not folder.is_dir():
        raise InputError(f"The golden samples' folder {folder} is missing. Restore it.")
    samples = []
    for path in _files_below(folder):
        kind, *rest = path.relative_to(folder).parts
        if not rest or path.suffix.lower() not in IMAGE_SUFFIXES:
            raise InputError(f"{path} is no golden sample. Remove it. {_LAYOUT}")
        samples.append(GoldenSample(path, kind.casefold() in _GOOD))
        if len(samples) > MAX_SAMPLES:
            raise InputError(f"{folder} has over {MAX_SAMPLES} golden samples. Keep fewer.")
    if len({sample.is_good for sample in samples}) < 2:
        raise InputError(f"{folder} needs golden samples of both kinds. {_LAYOUT}")
    return samples


def carried_samples(folder: ModelFolder) -> list[GoldenSample]:
    """List the samples that a version passed the gate with, and carries in its folder."""
    names = (name for name in folder.record().get("hashes", ()) if is_carried(name))
    return [GoldenSample(folder.path / name, name.split("/")[1] in _GOOD) for name in names]


def is_carried(name: str) -> bool:
    """Tell whether a file of a version is a golden sample."""
    return name.startswith(f"{files.GOLDEN}/")


def misjudged(model: ImageModel, samples: Sequence[GoldenSample]) -> dict[GoldenSample, Verdict]:
    """Return the samples that the model gets wrong. An `error` is never right."""
    results = model.inspect_all(partial(model.reader.open, sample.path) for sample in samples)
    return {
        sample: result
        for sample, result in zip(samples, results, strict=True)
        if result.verdict != ("ok" if sample.is_good else "nok")
    }


def describe(wrong: dict[GoldenSample, Verdict]) -> str:
    """Name the first few misjudged samples, with the model's reasons."""
    named = [
        f"The {'good' if sample.is_good else 'faulty'} {sample.path} {_OUTCOMES[result.verdict]}: "
        f"{result.reason}"
        for sample, result in list(wrong.items())[:_NAMED]
    ]
    return " ".join([f"It misjudges {len(wrong):,} golden sample(s).", *named])


def _files_below(folder: Path) -> Iterable[Path]:
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield from () if is_clutter_file(path.name) else [path]
        elif not is_clutter_folder(path.name):
            yield from _files_below(path)
