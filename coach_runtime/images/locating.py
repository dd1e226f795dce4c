"""Finds how far a part has shifted and turned, by a pattern from a reference image.

The pattern is correlated with a thumbnail at every angle, and the best matches are refined by
Lucas and Kanade's method. Only detail counts, so the light may change.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_runtime.images.blobs import Points

Grey = NDArray[np.float32]

_SIDE = 192  # Of the reference's thumbnail. All sizes below are in its pixels.
_STRIDE = 3  # Of the search.
_FINE, _COARSE, _BACKGROUND = 1.0, 3.0, 7.0  # Gaussian blurs. Detail lies between two.
_ANGLES = np.radians(np.arange(-180, 180, 4))
_CANDIDATES = 8
_POINTS = 1500  # The pattern's strongest edges.
_STEPS = 6
_MARGINS = (0.05, 0.15, 0.3, 1.0)  # Around the regions, as shares of the image's longer side.
_MIN_EDGES = 0.25  # A pattern's share of the image's edges, for the motion that it fixes least.
_TURN_COST = 0.003  # For half a turn, so that a symmetric part is taken to have turned least.
_MIN_MATCH = 0.6  # A normalised correlation.
_OTHER_ANGLE = math.radians(10)
_SYMMETRIC = 0.01  # A reference whose own pose leads all others by less looks the same when turned.
_LEAD_SHARE, _CLEAR_LEAD = 0.3, 0.03  # A pose needs either: that share of the reference's, or this.
_MAX_SIZE_RATIO = 2
_TINY = 1e-6


class Pose(NamedTuple):
    """A turn about the reference's origin, clockwise in radians, and then a shift in pixels."""

    angle: float = 0
    x: float = 0
    y: float = 0

    def to_frame(self, points: Points) -> Points:
        return np.asarray(points @ _rotations(self.angle).T + (self.x, self.y))

    def to_reference(self, points: Points) -> Points:
        return np.asarray((points - (self.x, self.y)) @ _rotations(self.angle))


def thumbnail(image: Image.Image, reference_wh: Sequence[int]) -> Image.Image:
    """Return the image in grey, at the scale at which that reference is searched for."""
    scale = _SIDE / max(reference_wh)
    width, height = (max(int(side * scale + _TINY), 2) for side in image.size)
    box = 0, 0, min(width / scale, image.width), min(height / scale, image.height)
    return image.convert("L").resize((width, height), Image.Resampling.BOX, box)


def choose_pattern(small: Image.Image, size_wh: Sequence[int], box: Sequence[float]) -> list[float]:
    """Return the least box around that one whose edges fix both a shift and a turn."""
    gradients = _gradients(_detail(np.asarray(small, np.float32), _FINE))
    places = np.indices(gradients.shape[:2])[::-1].transpose(1, 2, 0)
    slopes = _slopes(places / _SIDE - 0.5, gradients)
    whole = _normal_matrix(slopes) + _TINY * np.eye(3)
    for margin in _MARGINS:
        reach = margin * max(size_wh) * np.array([-1, -1, 1, 1])
        pattern = (box + reach).clip(0, [*size_wh, *size_wh])
        own = _normal_matrix(slopes[_window(pattern, size_wh)])
        if np.linalg.eigvals(np.linalg.solve(whole, own)).real.min() >= _MIN_EDGES:
            break
    return [round(corner) for corner in pattern.tolist()]


class Locator:
    """Any thread may call it."""

    def __init__(
        self, small: Image.Image, size_wh: Sequence[int], pattern: Sequence[float]
    ) -> None:
        """`small` is the reference's `thumbnail`, and `pattern` a box in the reference."""
        self._size_wh = size_wh
        grey = np.asarray(small, np.float32)
        is_pattern = np.zeros(grey.shape, np.bool_)
        is_pattern[_window(pattern, size_wh)] = True
        places = np.argwhere(is_pattern)[:, ::-1]
        if not len(places):
            raise ValueError("the pattern lies outside the reference")
        self._centre = places.mean(axis=0)
        self._radius = max(float(np.linalg.norm(places - self._centre, axis=1).max()), _STRIDE)
        coarse, fine = _detail(grey, _COARSE), _detail(grey, _FINE)
        self._coarse = coarse * is_pattern
        self._levels = [_Edges(one, places, self._centre, self._radius) for one in (coarse, fine)]
        self._spectra = lru_cache(2)(self._make_spectra)
        angles, _, matches = self._match(grey)
        is_turned = abs(angles) > _OTHER_ANGLE
        lead = float(matches.max() - matches[is_turned].max(initial=-1))
        self._least_lead = min(_LEAD_SHARE * lead, _CLEAR_LEAD) if lead > _SYMMETRIC else 0

    def locate(self, image: Image.Image) -> list[Pose]:
        """Return where the pattern lies, and then any poses that match almost as well.

        Those come if what tells one angle from another is hidden. None come if nothing matches.
        """
        ratios = np.divide(image.size, self._size_wh)
        if max(*ratios, *1 / ratios) > _MAX_SIZE_RATIO:
            return []
        grey = np.asarray(thumbnail(image, self._size_wh), np.float32)
        angles, centres, matches = self._match(grey)
        ranks = matches - _TURN_COST * abs(angles) / math.pi
        best, *others = np.argsort(-ranks)
        if matches[best] < _MIN_MATCH:
            return []
        rivals = (one for one in others if ranks[best] - ranks[one] < self._least_lead)
        return [self._pose(angles[one], centres[one]) for one in (best, *rivals)]

    def _match(self, grey: Grey) -> tuple[Points, Points, Points]:
        """Return the candidates' angles and centres, and how well each matches."""
        coarse, fine = _detail(grey, _COARSE), _detail(grey, _FINE)
        angles, centres = self._search(coarse)
        for edges, detail in zip(self._levels, (coarse, fine), strict=True):
            angles, centres, matches = edges.refine(detail, angles, centres)
        return np.arctan2(np.sin(angles), np.cos(angles)), centres, matches

    def _pose(self, angle: float, centre: Points) -> Pose:
        turned = _rotations(angle) @ (self._centre + 0.5)
        x, y = (centre + 0.5 - turned) * max(self._size_wh) / _SIDE
        return Pose(float(angle), float(x), float(y))

    def _search(self, coarse: Grey) -> tuple[Points, Points]:
        """Return the angles that match best, and the pattern's centre at each."""
        sparse = coarse[::_STRIDE, ::_STRIDE]
        rows, columns = sparse.shape
        reach = math.ceil(self._radius / _STRIDE)
        shape = (16 * math.ceil((rows + reach) / 16), 16 * math.ceil((columns + reach) / 16))
        patterns, disc = self._spectra(shape)
        products = np.fft.irfft2(np.fft.rfft2(sparse, shape) * patterns, shape)[:, :rows, :columns]
        energy = np.fft.irfft2(np.fft.rfft2(sparse**2, shape) * disc, shape)[:rows, :columns]
        scores = (products / np.sqrt(energy.clip(min=0.05 * energy.max() + _TINY))).reshape(
            len(_ANGLES), -1
        )
        highest = scores.max(axis=1)
        is_peak = (highest >= np.roll(highest, 1)) & (highest >= np.roll(highest, -1))
        peaks = np.argsort(np.where(is_peak, -highest, np.inf))[:_CANDIDATES]
        chosen = np.append(peaks, abs(_ANGLES).argmin())
        row, column = np.divmod(scores[chosen].argmax(axis=1), columns)
        return _ANGLES[chosen], _STRIDE * np.column_stack([column, row]).astype(float)

    def _make_spectra(self, shape: tuple[int, int]) -> tuple[NDArray[np.complexfloating], ...]:
        """Return what correlates an image with the pattern at each angle, and with its disc."""
        rows, columns = (np.fft.fftfreq(side, 1 / side) for side in shape)
        offsets = _STRIDE * np.stack(np.meshgrid(columns, rows), axis=-1).reshape(-1, 2)
        patterns = _sample(self._coarse, offsets @ _rotations(_ANGLES) + self._centre)
        disc = np.linalg.norm(offsets, axis=1) <= self._radius
        arrays = patterns.reshape(-1, *shape), disc.reshape(shape)
        return tuple(np.fft.rfft2(one.astype(np.float32)).conj() for one in arrays)


class _Edges:
    """The pattern's strongest edges, at one level of detail."""

    def __init__(self, detail: Grey, places: NDArray[np.intp], centre: Points, radius: float):
        gradients = _gradients(detail)[places[:, 1], places[:, 0]]
        strongest = np.argsort(-np.linalg.norm(gradients, axis=1), kind="stable")[:_POINTS]
        places, gradients = places[strongest], gradients[strongest]
        values = detail[places[:, 1], places[:, 0]]
        self._offsets = places - centre
        self._values = _unit(values)
        self._radius = radius
        slopes = _slopes(self._offsets / radius, gradients)
        slopes /= np.linalg.norm(values - values.mean()) + _TINY
        normal = _normal_matrix(slopes)
        damping = 1e-3 * np.trace(normal) + _TINY  # A round part has no angle to solve for.
        self._solution = np.linalg.solve(normal + damping * np.eye(3), slopes.T).T

    def refine(
        self, detail: Grey, angles: Points, centres: Points
    ) -> tuple[Points, Points, Points]:
        """Return each candidate's better angle and centre, and how well it then matches."""
        for _ in range(_STEPS):
            errors = self._seen(detail, angles, centres) - self._values
            steps = errors @ self._solution
            angles = angles - steps[:, 0] / self._radius
            centres = centres - (_rotations(angles) @ steps[:, 1:, None])[..., 0]
        return angles, centres, self._seen(detail, angles, centres) @ self._values

    def _seen(self, detail: Grey, angles: Points, centres: Points) -> Points:
        points = self._offsets @ _rotations(angles).swapaxes(1, 2) + centres[:, None]
        return _unit(_sample(detail, points))


def _rotations(angles: float | Points) -> Points:
    cos, sin = np.cos(angles), np.sin(angles)
    return np.stack([np.stack([cos, -sin], axis=-1), np.stack([sin, cos], axis=-1)], axis=-2)


def _window(box: Sequence[float] | Points, size_wh: Sequence[int]) -> tuple[slice, slice]:
    left, top, right, bottom = (round(corner * _SIDE / max(size_wh)) for corner in box)
    return slice(top, bottom), slice(left, right)


def _detail(grey: Grey, blur: float) -> Grey:
    rows, columns = grey.shape
    sharp, soft = (_blur(rows, one) @ grey @ _blur(columns, one).T for one in (blur, _BACKGROUND))
    return np.asarray(sharp - soft)


@lru_cache(32)
def _blur(length: int, sigma: float) -> Grey:
    places = np.arange(length)
    gaps = abs(places[:, None] - places) / sigma
    weights = np.exp(-0.5 * gaps**2) * (gaps < 4)  # Tiny numbers are slow to multiply.
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _gradients(detail: Grey) -> Points:
    down, across = np.gradient(detail.astype(float))
    return np.stack([across, down], axis=-1)


def _slopes(offsets: Points, gradients: Points) -> Points:
    """Return how each pixel changes with a turn, a shift across and a shift down."""
    turn = offsets[..., :1] * gradients[..., 1:] - offsets[..., 1:] * gradients[..., :1]
    return np.concatenate([turn, gradients], axis=-1)


def _normal_matrix(slopes: Points) -> Points:
    flat = slopes.reshape(-1, 3)
    return flat.T @ flat


def _sample(values: Grey, points: Points) -> Grey:
    """Interpolate at the points, whose whole numbers are pixels. Outside, it is 0."""
    padded = np.pad(values, ((1, 2), (1, 2)))
    stride = padded.shape[1]
    x = (points[..., 0] + 1).clip(0, values.shape[1] + 1).astype(np.float32)
    y = (points[..., 1] + 1).clip(0, values.shape[0] + 1).astype(np.float32)
    left, top = np.floor(x), np.floor(y)
    places = (top * stride + left).astype(np.intp)
    a, b, c, d = (padded.take(places + offset) for offset in (0, 1, stride, stride + 1))
    upper, lower = a + (b - a) * (x - left), c + (d - c) * (x - left)
    return np.asarray(upper + (lower - upper) * (y - top))


def _unit(values: NDArray[np.floating]) -> Points:
    centred = values - values.mean(axis=-1, keepdims=True)
    return np.asarray(centred / (np.linalg.norm(centred, axis=-1, keepdims=True) + 1e-3))
