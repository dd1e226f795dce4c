"""What is measured of each frame. Beside a model's own work, it takes next to no time."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Floats = NDArray[np.float32]

_LINES = 24  # Rows, and as many columns. They keep their pixels, so that a slight blur shows.
_STEPS = (1, 4, 16)  # Fine, medium and coarse detail lies between pixels this far apart.
_ROUNDING_NOISE = 0.5  # The energy that rounding to whole grey levels adds to a second difference.
_SIDE = 128  # Of the thumbnail. Pixels are sampled, not averaged, so that fine texture stays.
_CELLS = 8  # Along each side of the layout.
_SATURATED = 250
_TEXTURE_SIDE = 128
_TEXTURE_LEVELS = 4
_COLOUR_WEIGHT = 4  # In grey images it never varies, so nothing else gives it a scale.


@dataclass(frozen=True, eq=False)
class Frame:
    measures: dict[str, float]
    layout: Floats  # Where the detail lies: the logarithm of each cell's share of it.
    embedding: Floats

    @property
    def size_wh(self) -> tuple[int, int]:
        return int(self.measures["width"]), int(self.measures["height"])

    def as_json(self) -> dict[str, Any]:
        arrays = {"layout": self.layout.tolist(), "embedding": self.embedding.tolist()}
        return {"measures": self.measures, **arrays}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        layout, embedding = (np.array(fields[n], np.float32) for n in ("layout", "embedding"))
        return cls(fields["measures"], layout, embedding)


def measure(image: Image.Image, embedding: Floats | None = None) -> Frame:
    """Measure an RGB image. Without the model's embedding, its texture stands in."""
    thumbnail = _sampled(image, (_SIDE, _SIDE))
    measures = {"width": image.width, "height": image.height}
    return Frame(
        {**measures, **_exposure(image, thumbnail), **_detail(image)},
        _layout(np.asarray(thumbnail)),
        texture(image) if embedding is None else embedding,
    )


def texture(image: Image.Image) -> Floats:
    """Return the colour, and the response to edges and spots at four scales."""
    small = image.resize((_TEXTURE_SIDE,) * 2, Image.Resampling.BOX)
    colours = np.asarray(small, np.float32) + 4
    grey = colours.mean(axis=2)
    grey /= grey.mean()
    values = [*_COLOUR_WEIGHT * np.log(colours.mean(axis=(0, 1)) / colours.mean())]
    for _ in range(_TEXTURE_LEVELS):
        centre = grey[1:-1, 1:-1]
        right = grey[1:-1, 2:]
        below = grey[2:, 1:-1]
        spots = 4 * centre - right - below - grey[1:-1, :-2] - grey[:-2, 1:-1]
        edges = [abs(centre - other) for other in (right, below, grey[2:, 2:], grey[2:, :-2])]
        maps = np.stack([*edges, spots.clip(min=0), -spots.clip(max=0)]).reshape(6, -1)
        squares = np.square(maps)
        second = squares.mean(axis=1) ** 0.5
        fourth = np.square(squares).mean(axis=1) ** 0.25
        values += [*np.log(np.concatenate([maps.mean(axis=1), second, fourth]) + 1e-3)]
        grey = grey.reshape(len(grey) // 2, 2, -1, 2).mean(axis=(1, 3))
    return np.array(values, np.float32)


def _sampled(image: Image.Image, size_wh: tuple[int, int]) -> Image.Image:
    return image.resize(size_wh, Image.Resampling.NEAREST).convert("L")


def _exposure(image: Image.Image, thumbnail: Image.Image) -> dict[str, float]:
    shares = np.cumsum(thumbnail.histogram()) / _SIDE**2
    low, high = shares.searchsorted([0.05, 0.95]).tolist()
    varies = high > low or any(np.ptp(extrema) for extrema in image.getextrema())
    return {
        "highlights": high,
        "unsaturated": float(shares[_SATURATED - 1]),
        "grey_levels": high - low,
        "variation": float(varies),
    }


def _detail(image: Image.Image) -> dict[str, float]:
    """Return the bands as shares of a side, and all else as logarithms."""
    rows = np.asarray(_sampled(image, (image.width, _LINES)))
    columns = np.asarray(_sampled(image, (_LINES, image.height)))
    # Each runs downwards, so its slices are quick.
    lines = rows.T.astype(np.float32, order="C"), columns.astype(np.float32)
    pixels = np.concatenate(lines).ravel()
    level = float(pixels.sum()) / pixels.size
    spread = math.sqrt(_mean_square(pixels - level)) + 0.5
    across, down = ([_energy(some, step) for step in _STEPS] for some in lines)
    fine = across[0] + down[0]
    medium = across[1] + down[1]
    brightness = math.log(level + 1)
    bands = [_bands(some) for some in lines]
    return {
        "brightness": brightness,
        "contrast": math.log(spread) - brightness,
        "sharpness": math.log(fine / medium) / 2,
        "noise": math.log(fine) / 2,
        "detail_x": math.log(across[1]) / 2 - brightness,
        "detail_y": math.log(down[1]) / 2 - brightness,
        "focus_x": math.log(across[1] / across[2]) / 2,
        "focus_y": math.log(down[1] / down[2]) / 2,
        "band": max(band for band, _ in bands),
        "black_band": max(black for _, black in bands),
    }


def _mean_square(values: Floats) -> float:
    return float(np.vdot(values, values)) / max(values.size, 1)


def _energy(lines: Floats, step: int) -> float:
    slope = lines[step:] - lines[:-step]
    return max(_mean_square(slope[step:] - slope[:-step]) - _ROUNDING_NOISE, _ROUNDING_NOISE / 10)


def _bands(lines: Floats) -> tuple[float, float]:
    """Return the longest run of rows that repeat the row before, and the longest of black ones."""
    repeats = (lines[1:] == lines[:-1]).all(axis=1)
    if not repeats.any():
        return 0, 0
    is_black = ~lines[1:].any(axis=1)
    return _longest_run(repeats) / len(lines), _longest_run(repeats & is_black) / len(lines)


def _longest_run(flags: NDArray[np.bool_]) -> int:
    breaks = np.flatnonzero(np.concatenate([[True], ~flags, [True]]))
    return int(np.diff(breaks).max()) - 1


def _layout(thumbnail: NDArray[np.uint8]) -> Floats:
    grey = thumbnail.astype(np.int16)
    edges = np.zeros(grey.shape, np.int16)
    edges[:-1] = abs(grey[1:] - grey[:-1])
    edges[:, :-1] += abs(grey[:, 1:] - grey[:, :-1])
    cell = _SIDE // _CELLS
    sums = edges.reshape(_CELLS, cell, _SIDE).sum(axis=1, dtype=np.int16).reshape(-1, cell)
    logs = np.log(sums.mean(axis=1, dtype=np.float32) / cell + 0.5)
    return np.asarray(logs - logs.mean(), np.float32)
