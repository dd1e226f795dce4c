"""`profile.npz`: what a model's training images were like."""

import math
import threading
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from coach_runtime.errors import DamagedFile, NewerFormat
from coach_runtime.storage import atomically
from coach_runtime.verdicts.frames import Floats, Frame

FORMAT_VERSION = 2
_COLUMNS_OF_VERSION_1 = ("brightness", "contrast", "sharpness", "width", "height", "score")
_FIX = "Copy the model's files again."
_READING = threading.Lock()  # NumPy uses `ast`, which fails in threads (CPython's bug 106905).

_AXES = 64
_NEAREST = 3  # An image's distance is the mean of those to so many known ones.
_AROUND = 10  # So many known images show how sparse they are there.
_USUAL = 0.97  # This share of unchanged images has a novelty of 1 or less.
_PAIRED = 0.85  # The novelty that is enough for an image with a nearer twin among so many new ones.
_TOGETHER = 50
_MIN_HELD_OUT = 10
_COPY = 0.45  # Of the distance between known images. Other parts lie at 0.54 or more.
_TINY = 1e-6

Table = dict[str, Floats]  # By measure, with a value for each image.


class Measured(NamedTuple):
    frame: Frame
    score: float = math.nan  # NaN for a frame that was not judged.


@dataclass(frozen=True)
class Profile:
    """The training images come first, and then the held-out ones."""

    table: Table
    trained: int  # How many of them it was trained on.
    scoring: str  # The key of the thresholds and rules that gave the scores.
    neighbours: "Neighbours"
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

    def with_labels(self, is_good: NDArray[np.bool_]) -> Self:
        return replace(self, table=self.table | {"good": is_good.astype(np.float32)})

    def are_good(self, threshold: float) -> NDArray[np.bool_]:
        """Tell which show no defect. Without labels, those are all but the rejected ones."""
        if "good" in self.table:
            return self.table["good"] > 0
        return ~(self.table["score"] >= threshold)

    def held_out(self, name: str) -> Floats:
        return self.table[name][self.trained :]

    def points(self, measured: Sequence[Measured]) -> Floats:
        embeddings = np.array([one.frame.embedding for one in measured], np.float32)
        return self.neighbours.project(embeddings.reshape(-1, len(self.neighbours.mean)))

    def novelty(self, measured: Sequence[Measured]) -> Floats:
        return self.neighbours.novelty(self.points(measured))

    def has_copy_of(self, frame: Frame) -> bool:
        """Tell whether a known image is far nearer to the frame than to any other, as a copy is."""
        known = self.neighbours
        to_known = distances(self.points([Measured(frame)]), known.points)[0]
        return bool((to_known < _COPY * np.minimum(known.between.min(axis=1), known.spacing)).any())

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
            with _READING, np.load(path, allow_pickle=False) as stored:
                version = int(stored["format_version"])
                if version > FORMAT_VERSION:
                    raise NewerFormat(path, version, FORMAT_VERSION)
                own: dict[str, Any] = {
                    field.name: stored[field.name].astype(np.float32)
                    for field in fields(Neighbours)
                }
                names = stored["columns"].tolist() if version > 1 else _COLUMNS_OF_VERSION_1
                columns = np.concatenate([stored["train"], stored["held_out"]]).T
                layouts = stored["layouts"].astype(np.float32) if "layouts" in stored else None
                table = dict(zip(names, columns, strict=True))
                trained = len(stored["train"])
                scoring = str(stored["scoring"])
                return cls(table, trained, scoring, Neighbours(**own), layouts)
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise DamagedFile(path, f"{error!s:.200}", _FIX) from error


@dataclass(frozen=True)
class Neighbours:
    """The known images, as points along their embeddings' principal axes."""

    mean: Floats
    scale: Floats
    axes: Floats  # (width, axes)
    points: Floats  # (images, axes + 1). The last coordinate is the distance from the axes.
    limit: Floats  # One number.

    @classmethod
    def fit(cls, train: Floats, held_out: Floats) -> Self:
        """Fit the axes to `train`. The held-out images set the limit, and are then known too."""
        mean = train.mean(axis=0)
        spread = train.std(axis=0)
        scale = spread + 0.1 * np.median(spread) + _TINY  # So that a dead channel stays quiet.
        count = min(_AXES, max(len(train) // 4, 1))
        axes = np.linalg.svd((train - mean) / scale, full_matrices=False)[2][:count].T
        unit = np.ones((), np.float32)
        space = cls(mean, scale, axes.astype(np.float16).astype(np.float32), train[:0], unit)
        known = replace(space, points=space.project(train))
        limits = [np.quantile(known.novelty_at(known.between), _USUAL)]
        if len(held_out) >= _MIN_HELD_OUT:
            limits.append(np.quantile(known.novelty(space.project(held_out)), _USUAL))
        everything = space.project(np.concatenate([train, held_out]))
        return replace(space, points=everything, limit=np.array(max(*limits, _TINY), np.float32))

    def project(self, embeddings: Floats) -> Floats:
        standard = (embeddings - self.mean) / self.scale
        along = standard @ self.axes
        off = np.sqrt(np.maximum(_squared_lengths(standard) - _squared_lengths(along), 0))
        return np.concatenate([along, off[:, None]], axis=1, dtype=np.float32)

    def novelty(self, points: Floats) -> Floats:
        """Return each point's novelty: over 1 if it lies further out than nearly all known ones."""
        return self.novelty_at(distances(points, self.points))

    def are_novel(self, points: Floats, in_pairs: bool) -> NDArray[np.bool_]:
        """Tell which of some images that came together are novel.

        A new class can lie near the known ones, but its images are more like each other. With
        `in_pairs`, that counts too.
        """
        is_novel = np.zeros(len(points), np.bool_)
        for start in range(0, len(points), _TOGETHER):
            some = points[start : start + _TOGETHER]
            to_known = distances(some, self.points)
            to_others = distances(some, some)
            to_others[to_others < self.spacing / 2] = np.inf  # Itself, and its copies.
            has_twin = to_others.min(axis=1) < to_known.min(axis=1)
            limits = np.where(has_twin & in_pairs, _PAIRED, 1)
            is_novel[start : start + _TOGETHER] = self.novelty_at(to_known) > limits
        return is_novel

    @cached_property
    def spacing(self) -> float:
        """The usual distance from a known image to its nearest other."""
        return max(float(np.median(self.between.min(axis=1))), _TINY)

    @cached_property
    def between(self) -> Floats:
        between = distances(self.points, self.points)
        np.fill_diagonal(between, between.max())
        return between

    @cached_property
    def _sparseness(self) -> Floats:
        return np.asarray(np.sort(self.between)[:, : _AROUND // 2].mean(axis=1) + _TINY)

    def novelty_at(self, to_known: Floats) -> Floats:
        """Return the novelty of distances. They count for more where known images lie close."""
        around = to_known.argpartition(min(_AROUND, len(self.points)) - 1)[:, :_AROUND]
        nearest = np.sort(to_known)[:, :_NEAREST].mean(axis=1)
        return np.asarray(nearest / np.sqrt(self._sparseness[around].mean(axis=1)) / self.limit)


def as_table(measured: Sequence[Measured]) -> Table:
    rows = [{**one.frame.measures, "score": one.score} for one in measured]
    return {name: np.array([row[name] for row in rows], np.float32) for name in rows[0]}


def distances(some: Floats, others: Floats) -> Floats:
    squares = _squared_lengths(some)[:, None] + _squared_lengths(others)
    return np.asarray(np.sqrt(np.maximum(squares - 2 * some @ others.T, 0)), np.float32)


def _squared_lengths(points: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", points, points))
