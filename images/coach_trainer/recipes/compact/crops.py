"""Cuts random views of an image, with their labels."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from coach_pipeline.contract.labels import Annotation, Sample
from coach_runtime.images.masks import decode_columns
from coach_runtime.storage import json_sha256
from coach_trainer.cache import ArrayStore
from coach_trainer.recipes.compact.plan import Plan

HALF_COVERED = 127
_ZOOM, _STRETCH = 0.25, 0.1  # The most, as logarithms.
_SHIFT = 0.1  # The share of a view that may lie outside the image.
_MIN_VISIBLE = 0.25  # A cut object is labelled if this much of it shows,
_MIN_LENGTH = 0.25  # or it runs along this much of the view.
_MAX_MASKS = 12  # In one view.
_BILINEAR = Image.Resampling.BILINEAR
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Crop:
    pixels: Tensor  # uint8 (height, width, 3)
    boxes: Tensor  # (objects, 4): corners in its pixels.
    labels: Tensor
    mask_rows: Tensor  # Each object's row in `masks`, or -1.
    masks: Tensor  # uint8 (rows, height, width): how much of each pixel the object covers.

    def to(self, device: torch.device) -> Self:
        return type(self)(*(getattr(self, field.name).to(device) for field in fields(self)))


class Cropper:
    def __init__(self, plan: Plan, store: ArrayStore, host_root: Path) -> None:
        self._plan = plan
        self._store = store
        self._host_root = host_root

    def crop(
        self,
        sample: Sample,
        focus: Annotation | None,
        size_wh: tuple[int, int],
        rng: np.random.Generator,
    ) -> Crop:
        """Draw a view of that size that shows `focus`, or any part of the image."""
        window = self._window(sample, focus, size_wh, rng)
        pixels = self._pixels(sample, window, size_wh)
        boxes, *others = self._objects(sample, window, size_wh, rng)
        return Crop(*map(torch.tensor, (pixels, boxes.astype(np.float32), *others)))

    def _window(
        self,
        sample: Sample,
        focus: Annotation | None,
        size_wh: tuple[int, int],
        rng: np.random.Generator,
    ) -> Floats:
        """Draw corners in the image's pixels. They may lie outside it."""
        image = np.array([sample.width, sample.height], float)
        zoom = np.exp(rng.uniform(-_ZOOM, _ZOOM) + rng.uniform(-_STRETCH, _STRETCH, 2))
        size = image * size_wh / self._plan.working_size(sample) * zoom
        slack = _SHIFT * size
        low, high = np.minimum(image - size, 0) - slack, np.maximum(image - size, 0) + slack
        corner = rng.uniform(low, high)
        if focus and self._plan.is_cropped:
            start, extent = np.reshape(focus.box_xywh, (2, 2))
            corner = (start + (extent - size) * rng.random(2)).clip(low, high)
        return np.concatenate([corner, corner + size])

    def _pixels(
        self, sample: Sample, window: Floats, size_wh: tuple[int, int]
    ) -> NDArray[np.uint8]:
        whole = self._shrunk(sample)
        scale = np.divide(whole.shape[1::-1], (sample.width, sample.height))
        window = window * np.tile(scale, 2)
        left, top, right, bottom = _covering(window, whole.shape[1::-1])
        part = whole[top:bottom, left:right]
        fill = tuple(part[::4, ::4].mean(axis=(0, 1)).round().astype(int).tolist())
        return _resampled(part, window - [left, top] * 2, size_wh, fill)

    def _shrunk(self, sample: Sample) -> NDArray[np.uint8]:
        """Shrink the image, and keep it on disk, so it is decoded once and memory stays flat."""
        width, height = self._plan.working_size(sample)
        size = min(width, sample.width), min(height, sample.height)
        key = json_sha256(["resized", sample.pixels_key, size])
        pixels = self._store.get(key)
        if pixels is None:
            pixels = np.asarray(sample.open(self._host_root).resize(size, _BILINEAR))
            self._store.put(key, pixels)
        return pixels

    def _objects(
        self, sample: Sample, window: Floats, size_wh: tuple[int, int], rng: np.random.Generator
    ) -> tuple[Floats, NDArray[np.int64], NDArray[np.int64], NDArray[np.uint8]]:
        objects = [a for a in sample.annotations if not a.crowd]
        whole = np.array([a.box_xywh for a in objects], float).reshape(-1, 4)
        whole[:, 2:] += whole[:, :2]
        whole = whole.clip(0, [sample.width, sample.height] * 2)
        seen = whole.clip(np.tile(window[:2], 2), np.tile(window[2:], 2))
        mask_rows = np.full(len(objects), -1)
        masks: list[NDArray[np.uint8]] = []
        for n in rng.permutation(np.flatnonzero(_sides(seen).min(axis=1) > 0)).tolist():
            rle = objects[n].mask
            is_cut = (seen[n] != whole[n]).any()
            is_wanted = self._plan.has_masks and len(masks) < _MAX_MASKS
            if not rle or not (is_wanted or is_cut):
                continue
            left, top, right, bottom = _covering(seen[n], (sample.width, sample.height))
            mask = decode_columns(rle, left, right)[top:bottom]
            if is_cut:  # A slanting crack's box covers much that the crack never enters.
                bounds = bounds_of(mask) + [left, top] * 2
                seen[n] = bounds.clip(seen[n, [0, 1] * 2], seen[n, [2, 3] * 2])
            if is_wanted:
                mask_rows[n] = len(masks)
                inside = window - [left, top] * 2
                masks.append(_resampled(mask * np.uint8(255), inside, size_wh, 0))

        boxes = (seen - np.tile(window[:2], 2)) * np.tile(size_wh / _sides(window), 2)
        shows = _sides(seen).prod(axis=1) >= _MIN_VISIBLE * _sides(whole).prod(axis=1)
        is_long = (_sides(boxes) >= _MIN_LENGTH * np.array(size_wh)).any(axis=1)
        is_broad = (_sides(seen) >= np.minimum(_sides(whole), _sides(window) / 32)).all(axis=1)
        kept = (shows | is_long & is_broad) & (_sides(seen).min(axis=1) > 0)
        labels = np.array([a.label for a in objects], np.int64)
        covers = np.array(masks, np.uint8).reshape(-1, *size_wh[::-1])
        return boxes[kept], labels[kept], mask_rows[kept], covers


def _sides(boxes: Floats) -> Floats:
    return boxes[..., 2:] - boxes[..., :2]


def _covering(box: Floats, size_wh: tuple[int, ...]) -> list[int]:
    """Return the whole pixels of the image that the box touches: at least one."""
    start = np.floor(box[:2]).clip(0, np.subtract(size_wh, 1))
    return [*map(int, start), *map(int, np.ceil(box[2:]).clip(start + 1, size_wh))]


def bounds_of(mask: NDArray[np.bool_]) -> Floats:
    columns, rows = (np.flatnonzero(mask.any(axis=axis)) for axis in (0, 1))
    if not len(rows):
        return np.zeros(4)
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1], float)


def _resampled(
    part: NDArray[np.uint8], window: Floats, size_wh: tuple[int, int], fill: int | tuple[int, ...]
) -> NDArray[np.uint8]:
    """Return what a window shows of `part`, with `fill` around it."""
    image = Image.fromarray(part)
    start = np.floor(window[:2]).astype(int)
    canvas = Image.new(image.mode, (np.ceil(window[2:]).astype(int) - start).tolist(), fill)
    canvas.paste(image, tuple((-start).tolist()))
    return np.asarray(canvas.resize(size_wh, _BILINEAR, tuple(window - np.tile(start, 2))))
