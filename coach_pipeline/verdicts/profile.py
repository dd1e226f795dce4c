"""`profile.npz`: what a model's training images were like."""

import math
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from coach_pipeline.contract.atomic import atomically
from coach_pipeline.contract.errors import DamagedFile, NewerFormat
from coach_pipeline.verdicts.frames import Floats, Frame
from coach_pipeline.verdicts.novelty import Neighbours

FORMAT_VERSION = 2
_COLUMNS_OF_VERSION_1 = ("brightness", "contrast", "sharpness", "width", "height", "score")
_FIX = "Copy the model's files again."

Table = dict[str, Floats]  # By measure, with a value for each image.


class Measured(NamedTuple):
    frame: Frame
    score: float = math.nan  # NaN for a frame that was not judged.


def as_table(measured: Sequence[Measured]) -> Table:
    rows = [{**one.frame.measures, "score": one.score} for one in measured]
    return {name: np.array([row[name] for row in rows], np.float32) for name in rows[0]}


@dataclass(frozen=True)
class Profile:
    """The training images come first, and then the held-out ones."""

    table: Table
    trained: int  # How many of them it was trained on.
    scoring: str  # The key of the thresholds and rules that gave the scores.
    neighbours: Neighbours
    layouts: Floats | None  # Version 1 has none.

    @classmethod
    def of(cls, train: Sequence[Measured], held_out: Sequence[Measured], scoring: str) -> Self:
        every = [*train, *held_out]
        embeddings = np.array([one.frame.embedding for one in every], np.float32)
        neighbours = Neighbours.fit(embeddings[: len(train)], embeddings[len(train) :])
        layouts = np.array([one.frame.layout for one in every], np.float16).astype(np.float32)
        return cls(as_table(every), len(train), scoring, neighbours, layouts)

    def __len__(self) -> int:
        return len(self.table["width"])

    def train(self, name: str) -> Floats:
        return self.table[name][: self.trained]

    def held_out(self, name: str) -> Floats:
        return self.table[name][self.trained :]

    def points(self, measured: Sequence[Measured]) -> Floats:
        embeddings = np.array([one.frame.embedding for one in measured], np.float32)
        return self.neighbours.project(embeddings.reshape(-1, len(self.neighbours.mean)))

    def novelty(self, measured: Sequence[Measured]) -> Floats:
        return self.neighbours.novelty(self.points(measured))

    def write(self, path: Path) -> None:
        rows = np.column_stack([*self.table.values()])
        arrays: dict[str, Any] = asdict(self.neighbours) | {
            "format_version": FORMAT_VERSION,
            "axes": self.neighbours.axes.astype(np.float16),
            "columns": list(self.table),
            "train": rows[: self.trained],
            "held_out": rows[self.trained :],
            "scoring": self.scoring,
        }
        if self.layouts is not None:
            arrays["layouts"] = self.layouts.astype(np.float16)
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
                names = stored["columns"].tolist() if version > 1 else _COLUMNS_OF_VERSION_1
                columns = np.concatenate([stored["train"], stored["held_out"]]).T
                layouts = stored["layouts"].astype(np.float32) if "layouts" in stored else None
                table = dict(zip(names, columns, strict=True))
                trained, scoring = len(stored["train"]), str(stored["scoring"])
                return cls(table, trained, scoring, Neighbours(**own), layouts)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DamagedFile(path, f"{error!s:.200}", _FIX) from error
