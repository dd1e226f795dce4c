"""`profile.npz`: what a model's training images were like."""

import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from coach_pipeline.contract.atomic import atomically
from coach_pipeline.contract.errors import DamagedFile, InputError, NewerFormat
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.drift.measures import Floats, Measures, measure, measure_all
from coach_pipeline.drift.novelty import Neighbours
from coach_pipeline.runtime.image_model import ImageModel, Opener
from coach_pipeline.runtime.prefetch import prefetched
from coach_pipeline.vision.detections import EMBEDDING

FORMAT_VERSION = 1
_MAX_TRAIN, _MAX_HELD_OUT = 400, 150
_MAX_JUDGED_FOR_SCORES = 40  # By a model without embeddings. Those are the slow ones.
_FIX = "Copy the model's files again, or delete this one."

T = TypeVar("T")


def as_table(measured: Sequence[Measures]) -> Floats:
    """A row for each image, and a column for each of its numbers."""
    return np.array([one[:-1] for one in measured], np.float32).reshape(-1, 6)


def column(table: Floats, name: str) -> Floats:
    return table[:, Measures._fields.index(name)]


def scoring_key(model: ImageModel) -> str:
    """Scores can be compared only while this stays the same."""
    own = model.sessions.folder.manifest.fields
    return json_sha256([own.get("thresholds"), own.get("rules")])


@dataclass(frozen=True)
class Profile:
    train: Floats
    held_out: Floats
    scoring: str
    neighbours: Neighbours

    @classmethod
    def of(cls, model: ImageModel, train: Sequence[Opener], held_out: Sequence[Opener]) -> Self:
        """From an even spread of each. Scores are taken from the held-out images alone."""
        train, held_out = _spread(train, _MAX_TRAIN), _spread(held_out, _MAX_HELD_OUT)
        if model.sessions.get().has_output(EMBEDDING):
            ours, theirs = _whole(measure_all(model, train)), _whole(measure_all(model, held_out))
        else:
            judged = _spread(held_out, _MAX_JUDGED_FOR_SCORES)
            ours, theirs = _unjudged(train), _whole(measure_all(model, judged))
            theirs += _unjudged([one for one in held_out if one not in judged])
        embeddings = np.array([one.embedding for one in (*ours, *theirs)], np.float32)
        neighbours = Neighbours.fit(embeddings[: len(ours)], embeddings[len(ours) :])
        return cls(as_table(ours), as_table(theirs), scoring_key(model), neighbours)

    def points(self, measured: Sequence[Measures]) -> Floats:
        """Of those that have an embedding."""
        embeddings = np.array([one.embedding for one in measured if one.embedding is not None])
        return self.neighbours.project(embeddings.reshape(-1, len(self.neighbours.mean)))

    def novelty(self, measured: Sequence[Measures]) -> Floats:
        """NaN for an image without an embedding."""
        novelty = np.full(len(measured), np.nan, np.float32)
        rows = [row for row, one in enumerate(measured) if one.embedding is not None]
        novelty[rows] = self.neighbours.novelty(self.points(measured))
        return novelty

    def write(self, path: Path) -> None:
        arrays = {"format_version": FORMAT_VERSION, **asdict(self)}
        arrays |= arrays.pop("neighbours") | {"axes": self.neighbours.axes.astype(np.float16)}
        with atomically(path) as partial, partial.open("wb") as file:
            np.savez_compressed(file, **arrays)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with np.load(path, allow_pickle=False) as stored:
                if (version := int(stored["format_version"])) > FORMAT_VERSION:
                    raise NewerFormat(path, version, FORMAT_VERSION)
                own: dict[str, Any] = {
                    field.name: stored[field.name].astype(np.float32)
                    for field in fields(Neighbours)
                }
                tables = stored["train"], stored["held_out"]
                return cls(*tables, str(stored["scoring"]), Neighbours(**own))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DamagedFile(path, f"{error!s:.200}", _FIX) from error


def _spread(items: Sequence[T], most: int) -> list[T]:
    count = min(len(items), most)
    return [items[n * len(items) // count] for n in range(count)]


def _unjudged(openers: Sequence[Opener]) -> list[Measures]:
    return list(prefetched(lambda opener: measure(opener()), openers, 2))


def _whole(results: Iterable[Measures | InputError]) -> list[Measures]:
    measured = []
    for result in results:
        if isinstance(result, InputError):
            raise result
        measured.append(result)
    return measured
