"""Gathers what a flip might change about each class: how it looks, and where it lies."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageStat

from coach_pipeline.recipes.flips.descriptors import (
    SIDE,
    Colours,
    Descriptors,
    Edges,
    Floats,
    Offsets,
    Rings,
)
from coach_pipeline.runtime.devices import usable_cores
from coach_pipeline.vision.labels import Annotation, Sample, Split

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

T = TypeVar("T")
Point = tuple[float, float]
Pixels = NDArray[np.uint8]
Groups = dict[int, Descriptors]  # By label, all described in one way.


def gather_groups(train: Split) -> Iterator[Groups]:
    """Yield the classes' descriptors, once for each way to compare them."""
    yield from _picture_groups(train)
    yield from _offset_groups(train)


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


def _at_most(members: Sequence[T], count: int) -> list[T]:
    """Return so many of the members, evenly spread."""
    count = min(count, len(members))
    return [members[index * len(members) // count] for index in range(count)]


def _offset_groups(train: Split) -> Iterator[Groups]:
    """Yield each class's offsets from the image's centre, then from the other classes' centre."""
    from_centre = defaultdict[int, list[Floats]](list)
    from_others = defaultdict[int, list[Floats]](list)
    for sample in _at_most(_by_hash(train), _MAX_PLACED_IMAGES):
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
        for kept in np.eye(2, dtype=np.float32):
            yield {
                label: Offsets(np.array(_at_most(offsets, _MAX_MEMBERS)) * kept)
                for label, offsets in sorted(by_label.items())
            }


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
                label: kind.of(np.array(_at_most(pictures, _MAX_MEMBERS)))
                for label, pictures in sorted(by_label.items())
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
        for annotation in _at_most(objects, _MAX_PER_IMAGE):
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
        size, box = (end - start).astype(int).tolist(), tuple(shown.ravel().tolist())
        inside = image.resize(size, _BILINEAR, box, reducing_gap=_REDUCING_GAP)
        canvas.paste(inside, tuple(start.astype(int).tolist()))
    return np.asarray(canvas)
