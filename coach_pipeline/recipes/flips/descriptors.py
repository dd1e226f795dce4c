"""Ways to describe a group of things, so that they can be flipped and compared."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Axis = Literal["horizontal", "vertical"]
Floats = NDArray[np.float32]
Pictures = NDArray[np.uint8]  # (count, SIDE, SIDE, 3)

SIDE = 48
_DIRECTIONS, _CELLS = 12, 4
_ANGLES, _RINGS = 48, 10
_ARRAY_AXIS = {"horizontal": 2, "vertical": 1}


@dataclass(frozen=True)
class Descriptors(ABC):
    values: NDArray[Any]  # One row for each member of the group.

    def __len__(self) -> int:
        return len(self.values)

    def first(self, count: int) -> Self:
        return type(self)(self.values[:count])

    @abstractmethod
    def flipped(self, axis: Axis) -> Self:
        """Return the descriptors that the members would have if they were flipped."""

    def distances(self, others: Self) -> Floats:
        """Return the cosine distance from each member to each of the others."""
        ours = self.values.reshape(len(self), -1)
        theirs = others.values.reshape(len(others), -1)
        return np.asarray(1 - ours @ theirs.T)


class Colours(Descriptors):
    """Each picture at half its size, less the slope of its lighting."""

    @classmethod
    def of(cls, pictures: Pictures) -> Self:
        pixels = pictures.astype(np.float32)
        pixels = pixels[:, ::2] + pixels[:, 1::2]
        pixels = pixels[:, :, ::2] + pixels[:, :, 1::2]
        rows, columns = np.indices(pixels.shape[1:3], np.float32).reshape(2, -1)
        planes, _ = np.linalg.qr(np.stack([np.ones_like(rows), rows, columns], axis=1))
        flat = pixels.reshape(len(pixels), -1, 3)
        lighting = planes @ (planes.T @ flat)
        return cls(_unit_length(pixels - lighting.reshape(pixels.shape)))

    def flipped(self, axis: Axis) -> Self:
        return type(self)(np.flip(self.values, _ARRAY_AXIS[axis]).copy())


class Edges(Descriptors):
    """Histograms of oriented gradients, which suit textures and allow small shifts."""

    @classmethod
    def of(cls, pictures: Pictures) -> Self:
        grey = pictures @ np.ones(3, np.float32)
        down, across = np.gradient(grey, axis=(1, 2))
        down -= down.mean(axis=(1, 2), keepdims=True)  # The slope of the lighting.
        across -= across.mean(axis=(1, 2), keepdims=True)
        cell_sums = np.eye(_CELLS, dtype=np.float32).repeat(SIDE // _CELLS, axis=1)
        energies = []
        for step in range(_DIRECTIONS):
            angle = 2 * math.pi * step / _DIRECTIONS
            along = np.maximum(across * math.cos(angle) + down * math.sin(angle), 0)
            energies.append(cell_sums @ np.square(along) @ cell_sums.T)
        histograms = np.sqrt(np.stack(energies, axis=-1))
        return cls(_unit_length(histograms - histograms.mean(axis=-1, keepdims=True)))

    def flipped(self, axis: Axis) -> Self:
        half_turn = _DIRECTIONS // 2 if axis == "horizontal" else 0
        directions = (half_turn - np.arange(_DIRECTIONS)) % _DIRECTIONS
        return type(self)(np.flip(self.values, _ARRAY_AXIS[axis])[..., directions])


class Rings(Descriptors):
    """The spectra of rings around the centre, which tell handedness however a part is turned."""

    @classmethod
    def of(cls, pictures: Pictures) -> Self:
        centre = (SIDE - 1) / 2
        angles = np.linspace(0, 2 * math.pi, _ANGLES, endpoint=False)
        radii = np.linspace(0, centre, _RINGS + 1)[1:, None]
        rows = np.rint(centre + radii * np.sin(angles)).astype(int)
        columns = np.rint(centre + radii * np.cos(angles)).astype(int)
        rings = pictures[:, rows, columns] @ np.ones(3, np.float32)
        return cls(np.fft.rfft(_unit_length(rings - rings.mean(axis=2, keepdims=True))))

    def flipped(self, axis: Axis) -> Self:
        return type(self)(self.values.conj())  # The two flips differ only by a turn.

    def distances(self, others: Self) -> Floats:
        """Return each cosine distance at the angle at which the pair fits best."""
        ours = self.values.transpose(2, 0, 1).copy()
        theirs = others.values.conj().transpose(2, 1, 0).copy()
        correlations = np.fft.irfft(ours @ theirs, axis=0)
        return np.asarray(1 - correlations.max(axis=0))


class Offsets(Descriptors):
    """Places (x, y), measured from a point that a flip leaves where it is."""

    def flipped(self, axis: Axis) -> Self:
        signs = (-1, 1) if axis == "horizontal" else (1, -1)
        return type(self)(self.values * signs)

    def distances(self, others: Self) -> Floats:
        return np.asarray(np.linalg.norm(self.values[:, None] - others.values, axis=2))


def _unit_length(values: NDArray[Any]) -> Floats:
    lengths = np.linalg.norm(values.reshape(len(values), -1), axis=1)
    # A blank picture holds only rounding errors, which must not be magnified.
    lengths = np.where(lengths < 1, np.inf, lengths)
    return np.asarray((values.T / lengths).T, np.float32, order="C")
