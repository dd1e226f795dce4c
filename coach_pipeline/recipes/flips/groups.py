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
_SURVEY = 96  # The least longer side of the thumbnail in which the part is looked for.

T = TypeVar("T")
Pixels = NDArray[np.uint8]
Groups = dict[int, Descriptors]  # By label, all described in one way.


def gather_groups(train: Split) -> Iterator[Groups]:
    """Yield the classes' descriptors, once for each way to compare them."""
    yield from _picture_groups(train)
    yield from _offset_groups(train)


def _objects_by_label(sample: Sample) -> dict[int, list[Annotation]]:
    by_label = defaultdict[int, list[Annotation]](list)
    for annotation in sample.annotations:
        if not annotation.crowd and min(annotation.box_xywh[2:]) > 0:
            by_label[annotation.label].append(annotation)
    return by_label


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
            boxes = np.array([one.box_xywh for one in objects], np.float32)
            centres[label] = (boxes[:, :2] + boxes[:, 2:] / 2) / (sample.width, sample.height) - 0.5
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
    survey = image.reduce(max(max(image.size) // _SURVEY, 1))
    fill = tuple(ImageStat.Stat(survey).median)
    whole = np.asarray(survey.resize((SIDE, SIDE), Image.Resampling.BILINEAR))
    part = _square(survey, *_find_part(survey), fill)
    pictures: list[tuple[str, int, Pixels]] = []
    for label in _labels(sample):
        pictures += [("image", label, whole), ("part", label, part)]
    for label, objects in _objects_by_label(sample).items():
        for annotation in _at_most(objects, _MAX_PER_IMAGE):
            left, top, width, height = annotation.box_xywh
            centre = left + width / 2, top + height / 2
            for subject, context in _CONTEXTS.items():
                picture = _square(image, centre, context * max(width, height), fill)
                pictures.append((subject, label, picture))
    return pictures


def _find_part(image: Image.Image) -> tuple[tuple[float, float], float]:
    """Return the centre and the side of a square around the image's strongest edges."""
    grey = np.pad(np.asarray(image.convert("L"), float), 1, mode="edge")
    edges = np.hypot(*np.gradient(grey))[1:-1, 1:-1]
    rows, columns = np.nonzero(edges >= edges.max() / 3)
    radius = np.sqrt(rows.var() + columns.var())
    return (columns.mean() + 0.5, rows.mean() + 0.5), 3.5 * radius


def _square(
    image: Image.Image, centre_xy: tuple[float, float], side: float, fill: tuple[int, ...]
) -> Pixels:
    """Return that square of the image at SIDE pixels, with `fill` where it lies outside."""
    side = min(max(side, 4), 1.5 * max(image.size))
    # Not rounded to whole pixels, which would put every centre off to the same side.
    left, top = (middle - side / 2 for middle in centre_xy)
    canvas = Image.new("RGB", (math.ceil(side) + 1,) * 2, fill)
    canvas.paste(image, (-math.floor(left), -math.floor(top)))
    box = left % 1, top % 1, left % 1 + side, top % 1 + side
    return np.asarray(canvas.resize((SIDE, SIDE), Image.Resampling.BILINEAR, box, reducing_gap=2))
