"""Measures images with a model, to make its profile or to compare them with it."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from coach_runtime import files
from coach_runtime.errors import InputError, ModelError
from coach_runtime.images.detections import EMBEDDING
from coach_runtime.locations import home_folder
from coach_runtime.models.devices import prefetched
from coach_runtime.models.image_model import ImageModel, Opener, require_read
from coach_runtime.models.inspectors import AnomalyModel
from coach_runtime.sampling import spread
from coach_runtime.storage import json_sha256, read_versioned
from coach_runtime.verdicts.drift import Drift, Scoring, compare, doubt
from coach_runtime.verdicts.frames import Floats, Frame, measure
from coach_runtime.verdicts.operating_point import UNKNOWN_THRESHOLD, score_of
from coach_runtime.verdicts.profile import Measured, Profile

MAX_TRAIN, MAX_HELD_OUT = 400, 150  # The images in a profile.
_MAX_JUDGED_FOR_SCORES = 40  # By a model without embeddings. Those are the slow ones.


@dataclass(frozen=True)
class DriftDetector:
    model: ImageModel
    profile: Profile

    def compare(self, measured: Sequence[Measured]) -> Drift:
        return compare(self.profile, measured, scoring_of(self.model))

    def doubt(self, measured: Sequence[Measured]) -> Floats:
        return doubt(np.array([one.score for one in measured], np.float32), self.model.threshold)


def measure_all(model: ImageModel, openers: Iterable[Opener]) -> Iterator[Measured | InputError]:
    """Yield each image's measures and score, in order, however dark or blank it is."""
    for prediction in model.predict_all(openers):
        if isinstance(prediction, InputError):
            yield prediction
        else:
            assert prediction.frame
            yield Measured(prediction.frame, score_of(prediction, model.operating_point))


def frames_of(model: ImageModel, openers: Iterable[Opener]) -> list[Frame]:
    """Measure the images, and run the model only if it gives the embedding."""
    if model.backend().has_output(EMBEDDING):
        return [require_read(one).frame for one in measure_all(model, openers)]
    return list(prefetched(lambda opener: measure(opener()), openers, 2))


def scoring_key(model: ImageModel) -> str:
    """Return a key that stays the same for as long as the model's scores can be compared."""
    fields = model.folder.manifest.fields
    unknown = [fields[UNKNOWN_THRESHOLD]] if UNKNOWN_THRESHOLD in fields else []
    return json_sha256([fields.get("thresholds"), fields.get("rules"), *unknown])


def scoring_of(model: ImageModel) -> Scoring:
    is_anomaly = isinstance(model, AnomalyModel)
    rejects_unknown = is_anomaly or model.operating_point.unknown_threshold is not None
    return Scoring(scoring_key(model), model.threshold, rejects_unknown, is_anomaly)


def make_profile(model: ImageModel, train: Sequence[Opener], held_out: Sequence[Opener]) -> Profile:
    """Measure an even spread of each. Scores are taken from the held-out images alone."""
    held_out = spread(held_out, MAX_HELD_OUT)
    has_embeddings = model.backend().has_output(EMBEDDING)
    scored = held_out if has_embeddings else spread(held_out, _MAX_JUDGED_FOR_SCORES)
    theirs = list(map(require_read, measure_all(model, scored)))
    theirs += map(Measured, frames_of(model, [one for one in held_out if one not in scored]))
    ours = [Measured(frame) for frame in frames_of(model, spread(train, MAX_TRAIN))]
    return Profile.of(ours, theirs, scoring_key(model))


def find_profile(model: ImageModel) -> Profile:
    """Return the model's profile. For one that stores none, make it from its training images."""
    if model.profile is not None:
        return model.profile
    for listing, datasets in _listings(model.folder.path, model.folder.record().get("run")):
        try:
            splits = read_versioned(listing, 1)["splits"]
            train, valid = (
                [
                    model.reader.opener(_ListedImage(row, datasets))
                    for row in splits[name]["samples"]
                ]
                for name in ("train", "valid")
            )
            return make_profile(model, train, valid)
        except (OSError, LookupError, TypeError):
            continue
    raise ModelError(
        f"{model.folder.path} has no {files.PROFILE}, and the images that it was trained on are "
        "not here. Train it again, or give `coach drift` some of them with --reference."
    )


def known_hashes(model: ImageModel) -> set[str]:
    """Return the hashes of its train and valid images, if its version or its run is here."""
    for listing, _ in _listings(model.folder.path, model.folder.record().get("run")):
        splits = read_versioned(listing, 1)["splits"]
        return {row["sha256"] for name in ("train", "valid") for row in splits[name]["samples"]}
    return set()


def _listings(folder: Path, run: object) -> Iterator[tuple[Path, Path]]:
    """Yield each dataset.json that may be this model's, with the datasets/ of its home."""
    homes = [home for home in (*folder.parents[:4], home_folder()) if (home / "runs").is_dir()]
    runs = (path for home in homes for path in home.glob("runs/*/*") if path.name == run)
    for place in (folder, *runs):
        if (place / files.DATASET).is_file():
            yield place / files.DATASET, next(iter(homes), folder) / "datasets"


class _ListedImage:
    """A row of dataset.json. Its home may have been moved since, with the datasets in it."""

    def __init__(self, row: dict[str, Any], datasets: Path) -> None:
        _, was_inside, rest = row["path"].rpartition("/datasets/")
        has_moved = was_inside and not Path(row["path"]).exists()
        self.path = str(datasets / rest if has_moved else row["path"])
        self._sha256 = row["sha256"]

    def read(self) -> bytes:
        content = Path(self.path).read_bytes()
        if hashlib.sha256(content).hexdigest() != self._sha256:
            raise FileNotFoundError(self.path)
        return content
