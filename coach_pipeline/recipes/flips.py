"""Chooses from the training images whether a detector may learn from flipped ones.

Each class's pictures and places become groups of descriptors. An axis is not flipped if that moves
a group away from itself, or onto another group.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

from coach_pipeline.contract.events import Listener, Notice
from coach_pipeline.contract.labels import Annotation, Sample, Split
from coach_runtime.models.devices import usable_cores
from coach_runtime.sampling import spread

Axis = Literal["horizontal", "vertical", "diagonal"]
Floats = NDArray[np.float32]
Pictures = NDArray[np.uint8]  # (count, SIDE, SIDE, 3)
Point = tuple[float, float]
Pixels = NDArray[np.uint8]
Groups = dict[int, "Descriptors"]  # By label, all described in one way.

PARAMETERS: dict[str, Axis] = {f"{axis}_flips": axis for axis in get_args(Axis)}

# The tests.
_MIN_ALONE, _MIN_WITH_TWIN = 5, 3  # Fewer members often point one way by chance.
_MIN_AGREEMENT = 0.8  # The margins' sum, over that of their sizes: nine tenths point one way.
_MIN_Z = 3.0  # In standard errors.
_MIN_MARGIN = 0.33  # As a share of the distance. Lighting from one side alone gives less.
_MIN_DISTANCE = 0.02  # Identical symmetric parts, a pixel off centre, give less.
_CLEAR_MARGIN = 0.5  # Too few members for _MIN_Z must each have this.
_NOISE = 1e-3  # Distances that differ by less are equal.
_PROBES = 6  # The members of each group that are compared to find its likeliest twin.

# The groups that they compare.
ALL, GOOD = -2, -1  # In place of a label: every image, and those with no objects.
_MIN_IMAGES, _MAX_IMAGES = 16, 48  # Of each class.
_MAX_PIXELS = 100_000_000  # No more are decoded, once each class has its fewest images.
_MAX_PER_IMAGE = 3  # Objects of one class.
_MAX_MEMBERS = 64  # Of one group.
_MAX_PLACED_IMAGES = 5000
_MAX_THREADS = 4
_CONTEXTS = {"object": 1.2, "surroundings": 3.0}  # A picture's side, over that of its object.
_SURVEY = 96  # The side of the thumbnail in which the part is looked for.
_STRONG_EDGE = 1 / 3  # As a share of the strongest.
_PART_SIDE = 3.5  # In standard deviations of the strong edges' places.
_BILINEAR, _REDUCING_GAP = Image.Resampling.BILINEAR, 3

# The descriptors of a picture.
SIDE = 48
_DIRECTIONS, _CELLS = 12, 4
_ANGLES, _RINGS = 48, 10
_QUARTER_TURNS = {"vertical": 0, "diagonal": 1, "horizontal": 2}  # Where a flip sends direction 0.


def choose_flips(train: Split, params: Mapping[str, Any], emit: Listener) -> dict[str, bool]:
    """Return a value for each flip that is null in `params`, and say what was chosen."""
    axes = [axis for name, axis in PARAMETERS.items() if params.get(name, False) is None]
    if not axes:
        return {}
    reasons = find_asymmetries(train, axes)
    # With the diagonal, a flip along either axis gives the other.
    if any(axis in reasons or params.get(name) is False for name, axis in PARAMETERS.items()):
        reasons.setdefault("diagonal", "another flip is off")
    chosen = {name: axis not in reasons for name, axis in PARAMETERS.items() if axis in axes}
    for name, is_flipped in chosen.items():
        reason = reasons.get(PARAMETERS[name], "flipped images look like the others")
        emit(Notice(message=f"Chose {name}: {str(is_flipped).lower()}, because {reason}."))
    return chosen


def find_asymmetries(train: Split, axes: Sequence[Axis]) -> dict[Axis, str]:
    """Return each of the axes along which the images must not be flipped, with the reason."""
    reasons: dict[Axis, str] = {}
    for groups in chain(_picture_groups(train), _offset_groups(train)):
        for axis in axes:
            reason = reasons.get(axis) or _objection(groups, axis, train.classes)
            if reason:
                reasons[axis] = reason
        if len(reasons) == len(axes):
            break
    return reasons


def _objection(groups: Groups, axis: Axis, classes: Sequence[str]) -> str | None:
    names = {ALL: "the images", GOOD: "good parts"}
    names |= {label: f"examples of {name!r}" for label, name in enumerate(classes)}
    for label, group in groups.items():
        if _has_direction(group, axis):
            return f"{names[label]} look different when flipped"
    of_classes = {label: group for label, group in groups.items() if label != ALL}
    for label in of_classes:
        twin = _find_twin(label, of_classes, axis)
        if twin is not None:
            return f"flipped {names[label]} look like {names[twin]}"
    return None


def _has_direction(group: Descriptors, axis: Axis) -> bool:
    """Return whether the members, once flipped, lie well apart from the others in their group."""
    if len(group) < _MIN_ALONE:
        return False
    same = _neighbour_distances(_to_others(group, group))
    flipped = _neighbour_distances(_to_others(group.flipped(axis), group))
    margin = flipped.mean() - same.mean()
    is_large = margin > max(_MIN_MARGIN * flipped.mean(), _MIN_DISTANCE)
    return bool(is_large) and _are_nearer(same, flipped)


def _find_twin(label: int, groups: Mapping[int, Descriptors], axis: Axis) -> int | None:
    """Return the group that a flip turns this one into, however little the two differ."""
    group = groups[label]
    others = [other for other in groups if other != label]
    if len(group) < _MIN_WITH_TWIN or not others:
        return None
    flipped = group.flipped(axis)
    probes = flipped.first(_PROBES)
    twin = min(others, key=lambda other: probes.distances(groups[other].first(_PROBES)).mean())
    # As many of each, since a larger group has nearer neighbours.
    count = min(len(group) - 1, len(groups[twin]))
    theirs = groups[twin].first(count)

    def to_own_and_twin(members: Descriptors) -> tuple[Floats, Floats]:
        to_own = _neighbour_distances(_to_others(members, group)[:, :count])
        return to_own, _neighbour_distances(members.distances(theirs))

    to_own, to_twin = to_own_and_twin(flipped)
    if _are_nearer(to_twin, to_own) and _are_nearer(*to_own_and_twin(group)):
        return twin
    return None


def _are_nearer(near: Floats, far: Floats) -> bool:
    """Return whether the first of each pair of distances is nearly always less, beyond chance."""
    margins = np.where(np.abs(far - near) < _NOISE, 0, far - near)
    if margins.sum() <= _MIN_AGREEMENT * np.abs(margins).sum():
        return False
    is_significant = margins.sum() >= _MIN_Z * np.linalg.norm(margins)
    is_clear = (margins > _CLEAR_MARGIN * far).all()
    return bool(is_significant or is_clear)


def _to_others(members: Descriptors, group: Descriptors) -> Floats:
    """Return the distances from each member, perhaps flipped, to all of its group but itself."""
    count = len(group)
    return members.distances(group)[~np.eye(count, dtype=bool)].reshape(count, count - 1)


def _neighbour_distances(distances: Floats) -> Floats:
    """Return each row's distance to a near neighbour."""
    # Not to the very nearest, which may be another shot of the same part.
    rank = math.isqrt(distances.shape[1]) - 1
    return np.sort(distances, axis=1)[:, rank]


def _picture_groups(train: Split) -> Iterator[Groups]:
    """Yield each class's pictures, for each thing that they show and each way to describe it."""
    by_subject: dict[str, dict[int, list[Pixels]]] = defaultdict(lambda: defaultdict(list))
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        for of_sample in pool.map(_cut_pictures, _choose_samples(train)):
            for subject, label, picture in of_sample:
                by_subject[subject][label].append(picture)
    for by_label in by_subject.values():
        for kind in (Colours, Edges, Rings):
            yield {
                label: kind.of(np.array(spread(pictures, _MAX_MEMBERS)))
                for label, pictures in sorted(by_label.items())
            }


def _offset_groups(train: Split) -> Iterator[Groups]:
    """Yield each class's offsets from the image's centre, then from the other classes' centre."""
    from_centre = defaultdict[int, list[Floats]](list)
    from_others = defaultdict[int, list[Floats]](list)
    for sample in spread(_by_hash(train), _MAX_PLACED_IMAGES):
        centres = {}
        for label, objects in _objects_by_label(sample).items():
            places = np.array([_centre(one) for one in objects], np.float32)
            centres[label] = places / (sample.width, sample.height) - 0.5
        for label, own in centres.items():
            from_centre[label].extend(own)
            others = [places for other, places in centres.items() if other != label]
            if others:
                from_others[label].extend(own - np.concatenate(others).mean(axis=0))
    for by_label in (from_centre, from_others):
        # Each axis alone, or the spread along one would hide a side along the other.
        for kind in (OffsetsAcross, OffsetsDown):
            yield {
                label: kind(np.array(spread(offsets, _MAX_MEMBERS)))
                for label, offsets in sorted(by_label.items())
            }


def _by_hash(train: Split) -> list[Sample]:
    """Return the images in an order that their names and their times do not decide."""
    return sorted(train.samples, key=lambda sample: sample.sha256)


def _choose_samples(train: Split) -> list[Sample]:
    """Take images of each class in turn, so that rare classes are among them."""
    by_label = defaultdict[int, list[Sample]](list)
    for sample in _by_hash(train):
        for label in _labels(sample):
            by_label[label].append(sample)
    chosen: dict[str, Sample] = {}
    for turn, samples in enumerate(zip_longest(*by_label.values())):
        pixels = sum(one.width * one.height for one in chosen.values())
        if turn >= _MAX_IMAGES or (turn >= _MIN_IMAGES and pixels > _MAX_PIXELS):
            break
        chosen |= {sample.sha256: sample for sample in samples if sample}
    return list(chosen.values())


def _cut_pictures(sample: Sample) -> list[tuple[str, int, Pixels]]:
    """Return small square pictures of the image, of the part in it and of some of its objects."""
    image = sample.open()
    survey = image.resize((_SURVEY, _SURVEY), _BILINEAR, reducing_gap=_REDUCING_GAP)
    fill = tuple(ImageStat.Stat(survey).median)
    whole = np.asarray(survey.resize((SIDE, SIDE), _BILINEAR))
    part = _square(image, *_find_part(image, survey), fill)
    pictures: list[tuple[str, int, Pixels]] = []
    for label in _labels(sample):
        pictures += [("image", label, whole), ("part", label, part)]
    for label, objects in _objects_by_label(sample).items():
        for annotation in spread(objects, _MAX_PER_IMAGE):
            side = max(annotation.box_xywh[2:])
            for subject, context in _CONTEXTS.items():
                picture = _square(image, _centre(annotation), context * side, fill)
                pictures.append((subject, label, picture))
    return pictures


def _find_part(image: Image.Image, survey: Image.Image) -> tuple[Point, float]:
    """Return the centre and the side of a square around the image's strongest edges."""
    grey = np.asarray(survey.convert("L"), float)
    edges = np.hypot(*np.gradient(grey))
    rows, columns = np.nonzero(edges >= _STRONG_EDGE * edges.max())
    x = (columns + 0.5) * image.width / survey.width
    y = (rows + 0.5) * image.height / survey.height
    return (x.mean(), y.mean()), _PART_SIDE * math.sqrt(x.var() + y.var())


def _square(image: Image.Image, centre_xy: Point, side: float, fill: tuple[int, ...]) -> Pixels:
    """Return that square of the image at SIDE pixels, with `fill` where it lies outside."""
    side = min(max(side, 1), 1.5 * max(image.size))
    step = side / SIDE
    # Not rounded to the image's pixels, which would put every centre off to the same side.
    corner = np.subtract(centre_xy, side / 2)
    start = np.ceil(-corner / step).clip(0, SIDE)
    end = np.floor((image.size - corner) / step).clip(0, SIDE)
    canvas = Image.new("RGB", (SIDE, SIDE), fill)
    if (end > start).all():
        shown = (corner + step * np.array([start, end])).clip(0, image.size)
        size = (end - start).astype(int).tolist()
        box = tuple(shown.ravel().tolist())
        inside = image.resize(size, _BILINEAR, box, reducing_gap=_REDUCING_GAP)
        canvas.paste(inside, tuple(start.astype(int).tolist()))
    return np.asarray(canvas)


def _objects_by_label(sample: Sample) -> dict[int, list[Annotation]]:
    by_label = defaultdict[int, list[Annotation]](list)
    for annotation in sample.annotations:
        x, y = _centre(annotation)
        is_inside = 0 <= x <= sample.width and 0 <= y <= sample.height
        if is_inside and not annotation.crowd and min(annotation.box_xywh[2:]) > 0:
            by_label[annotation.label].append(annotation)
    return by_label


def _centre(annotation: Annotation) -> Point:
    left, top, width, height = annotation.box_xywh
    return left + width / 2, top + height / 2


def _labels(sample: Sample) -> list[int]:
    """Return the groups that the whole image belongs to."""
    labels = list(_objects_by_label(sample)) if sample.annotations else [GOOD]
    return [ALL, *labels]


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
        return type(self)(_flip(self.values, axis).copy())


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
        turn = _QUARTER_TURNS[axis] * _DIRECTIONS // 4
        directions = (turn - np.arange(_DIRECTIONS)) % _DIRECTIONS
        return type(self)(_flip(self.values, axis)[..., directions])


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
        return type(self)(self.values.conj())  # The flips differ only by a turn.

    def distances(self, others: Self) -> Floats:
        """Return each cosine distance at the angle at which the pair fits best."""
        ours = self.values.transpose(2, 0, 1).copy()
        theirs = others.values.conj().transpose(2, 1, 0).copy()
        correlations = np.fft.irfft(ours @ theirs, axis=0)
        return np.asarray(1 - correlations.max(axis=0))


class Offsets(Descriptors):
    """Places (x, y), measured from a point that a flip leaves where it is."""

    column: ClassVar[int]  # The one that is compared.

    def flipped(self, axis: Axis) -> Self:
        if axis == "diagonal":
            return type(self)(self.values[:, ::-1])
        signs = (-1, 1) if axis == "horizontal" else (1, -1)
        return type(self)(self.values * signs)

    def distances(self, others: Self) -> Floats:
        return np.asarray(abs(self.values[:, self.column, None] - others.values[:, self.column]))


class OffsetsAcross(Offsets):
    column = 0


class OffsetsDown(Offsets):
    column = 1


def _flip(pictures: NDArray[Any], axis: Axis) -> NDArray[Any]:
    if axis == "diagonal":
        return pictures.swapaxes(1, 2)
    return np.flip(pictures, 2 if axis == "horizontal" else 1)


def _unit_length(values: NDArray[Any]) -> Floats:
    lengths = np.linalg.norm(values.reshape(len(values), -1), axis=1)
    # A blank picture holds only rounding errors, which must not be magnified.
    lengths = np.where(lengths < 1, np.inf, lengths)
    return np.asarray((values.T / lengths).T, np.float32, order="C")
