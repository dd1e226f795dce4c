"""Finds a model's profile. A model from an earlier release stores none, so one is made."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from coach_pipeline.contract import files
from coach_pipeline.contract.errors import DatasetError, ModelError
from coach_pipeline.drift.measures import make_profile
from coach_pipeline.runtime.image_model import ImageModel, Opener
from coach_pipeline.storage.locations import home_folder
from coach_pipeline.verdicts.profile import Profile
from coach_pipeline.vision.labels import LabelledImages, Sample


def profile_of_samples(
    model: ImageModel, train: Sequence[Sample], valid: Sequence[Sample]
) -> Profile:
    def openers(samples: Sequence[Sample]) -> list[Opener]:
        return [model._reader.opener(sample) for sample in samples]

    return make_profile(model, openers(train), openers(valid))


def find_profile(model: ImageModel) -> Profile:
    """Raises ModelError if there is none, and its training images cannot be found."""
    folder = model.sessions.folder
    if model._profile is not None:
        return model._profile
    for path, datasets in _listings(folder.path, folder.record().get("run")):
        splits = LabelledImages.read(path).splits
        train, valid = (_moved_to(datasets, splits[name].samples) for name in ("train", "valid"))
        try:
            return profile_of_samples(model, train, valid)
        except DatasetError:
            continue
    raise ModelError(
        f"{folder.path} has no {files.PROFILE}, and the images that it was trained on are not "
        "here. Train it again, or give `coach drift` some of them with --reference."
    )


def _listings(folder: Path, run: object) -> Iterator[tuple[Path, Path]]:
    """Each dataset.json that may be this model's, with the datasets/ of its home."""
    homes = [home for home in (*folder.parents[:4], home_folder()) if (home / "runs").is_dir()]
    runs = (path for home in homes for path in home.glob("runs/*/*") if path.name == run)
    for place in (folder, *runs):
        if (place / files.DATASET).is_file():
            yield place / files.DATASET, next(iter(homes), folder) / "datasets"


def _moved_to(datasets: Path, samples: Sequence[Sample]) -> list[Sample]:
    """A home may have been moved, with its datasets in it."""

    def path_of(sample: Sample) -> str:
        _, was_inside, rest = sample.path.rpartition("/datasets/")
        return (
            str(datasets / rest) if was_inside and not Path(sample.path).exists() else sample.path
        )

    return [replace(sample, path=path_of(sample)) for sample in samples]
