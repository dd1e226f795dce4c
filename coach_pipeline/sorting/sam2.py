"""SAM 2, which outlines what a person clicks. The trainer exports it once for each home."""

import math
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_pipeline.contract.events import Listener
from coach_pipeline.contract.job import Job
from coach_pipeline.contract.labels import Sample
from coach_pipeline.contract.sam2 import DECODER, FEATURES, HUB_ID, SIDE
from coach_pipeline.locks import holding
from coach_pipeline.recipes.anomaly import Anomaly
from coach_pipeline.sorting.clicks import Click, heat_outline, hottest, pieces_at
from coach_pipeline.stages.untuned import UntunedExport
from coach_pipeline.training.base_weights import PINNED, resolve
from coach_pipeline.training.context import RunContext, cache_folder, training_device
from coach_pipeline.training.run_folder import Run
from coach_pipeline.training.runners import DefaultRunner, JobRequest, find_program
from coach_runtime import files
from coach_runtime.images.masks import Rle, decode_mask, encode_window, resize_bilinear
from coach_runtime.models.backend import CPU, open_graph
from coach_runtime.storage import altered_files, write_text
from coach_runtime.verdicts.frames import Floats

_REVISION = 1  # Raise it with any change to the graphs.
_RECORD = "export.done.json"
_WINDOW = 0.5  # Of the photo's side. A small defect is lost in the whole.
_MIN_WINDOW = 128  # Pixels.
_STEP = 0.8  # Between the places that a guess tries, in cells of the heat map.
_WITHIN = 0.7  # The share of a guess that must be hot.
Box = tuple[int, int, int, int]


def _folder(context: RunContext) -> Path:
    return cache_folder(context) / "sam2" / f"{PINNED[HUB_ID][:12]}-{_REVISION}"


def is_exported(context: RunContext) -> bool:
    return (_folder(context) / _RECORD).exists()


def export(context: RunContext, emit: Listener, stop: threading.Event | None = None) -> Path:
    """Return the folder of the graphs. If the cache lacks them, download and export SAM 2."""
    run = Run(_folder(context))
    with holding(run.folder / ".queue"), run.locked():
        kept = UntunedExport.read_or_none(run.folder / _RECORD)
        if kept and not altered_files(run.folder, kept.artifacts):
            return run.folder
        context = replace(context, container_name=None)
        base = resolve(HUB_ID, emit)
        # The image that training will need, though an export needs no GPU.
        program = find_program(Anomaly, context, training_device(context), emit)
        job = Job(
            recipe="sam2",
            trainer="coach_trainer.sam2:Sam2Exporter",
            steps=["export"],
            params={"seed": 0},
            device="cpu",
            device_reason="an export needs no GPU",
            runner=program.runner,
            image_digest=program.digest,
            base=base,
            untuned=True,
            dataset_fingerprint="",
            dataset_folders=[],
        )
        write_text(run.folder / files.DATASET, "{}")  # The runner mounts it.
        result = DefaultRunner().run(JobRequest(job, run, context, program, emit, stop))
        UntunedExport(artifacts=result.artifacts, results={}).write(run.folder / _RECORD)
    return run.folder


class Sam2:
    def __init__(self, folder: Path) -> None:
        self._encoder = open_graph(folder / files.ONNX, [CPU])
        self._decoder = open_graph(folder / DECODER, [CPU])
        self._features = lru_cache(4)(self._encode)

    def outline(self, photo: Sample, clicks: Sequence[Click], zoom: float = 1) -> Rle | None:
        """Outline what the first click is on. With more `zoom`, it looks more closely."""
        size = photo.width, photo.height
        whole = 0, 0, *size
        window = _window(size, clicks[0], min(_WINDOW, 1 / zoom))
        left, top, right, bottom = window
        if not all(left <= one.x < right and top <= one.y < bottom for one in clicks):
            window = whole
        mask = self._mask(photo, window, clicks)
        if _is_cut_off(mask, window, size):
            window = whole
            mask = self._mask(photo, window, clicks)
        return encode_window(mask, window[:2], size) if mask.any() else None

    def guess(self, photo: Sample, heat: Floats) -> Rle:
        """Outline the surest object within the heat map's own outline, or else give that."""
        size = photo.width, photo.height
        centre = hottest(heat, size)
        window = _window(size, centre, _WINDOW)
        left, top, right, bottom = window
        hot = heat_outline(heat, size)
        cell = math.sqrt(math.prod(size) / heat.size)
        steps = product((-_STEP * cell, 0, _STEP * cell), repeat=2)
        clicks = [Click(round(centre.x + across), round(centre.y + down)) for across, down in steps]
        found = [self._decode(photo, window, [click]) for click in clicks]
        logits, scores = map(np.concatenate, zip(*found, strict=True))

        is_hot = Image.fromarray(decode_mask(hot)).resize(logits.shape[1:], box=window)
        areas = (logits > 0).sum(axis=(1, 2))
        fits = ((logits > 0) & np.asarray(is_hot)).sum(axis=(1, 2)) > _WITHIN * areas
        best = logits[np.where(fits, scores, -1).argmax()]
        mask = pieces_at(resize_bilinear(best, bottom - top, right - left) > 0, [])
        return encode_window(mask, (left, top), size) if fits.any() and mask.any() else hot

    def _mask(self, photo: Sample, window: Box, clicks: Sequence[Click]) -> NDArray[np.bool_]:
        """Return the mask within the window that agrees with the most clicks, and is the surest."""
        left, top, right, bottom = window
        within = [Click(one.x - left, one.y - top, one.is_defect) for one in clicks]
        logits, scores = self._decode(photo, window, clicks)
        masks = [resize_bilinear(one, bottom - top, right - left) > 0 for one in logits]
        agreed = [sum(mask[one.y, one.x] == one.is_defect for one in within) for mask in masks]
        return pieces_at(masks[int(np.argmax(np.add(agreed, scores)))], within)

    def _decode(self, photo: Sample, window: Box, clicks: Sequence[Click]) -> list[Floats]:
        """Return three masks' logits over the window, and how sure it is of each."""
        corner, end = np.reshape(window, (2, 2))
        points = (np.array([(one.x, one.y) for one in clicks]) - corner) * SIDE / (end - corner)
        inputs = {
            **self._features(replace(photo, annotations=()), window),
            "points": points.astype(np.float32),
            "labels": np.array([one.is_defect for one in clicks], np.int64),
        }
        return list(self._decoder.run(None, inputs))

    def _encode(self, photo: Sample, window: Box) -> dict[str, NDArray[np.float32]]:
        image = photo.open().resize((SIDE, SIDE), Image.Resampling.BICUBIC, window)
        found = self._encoder.run(FEATURES, {"image": np.asarray(image)[None]})
        return dict(zip(FEATURES, found, strict=True))


def _window(size_wh: tuple[int, int], centre: Click, share: float) -> Box:
    """Return a square around the click, within the photo. `share` is of the photo's mean side."""
    side = max(round(share * math.sqrt(math.prod(size_wh))), _MIN_WINDOW)
    width, height = (min(side, length) for length in size_wh)
    left = min(max(centre.x - width // 2, 0), size_wh[0] - width)
    top = min(max(centre.y - height // 2, 0), size_wh[1] - height)
    return left, top, left + width, top + height


def _is_cut_off(mask: NDArray[np.bool_], window: Box, size_wh: tuple[int, int]) -> bool:
    """Tell whether the mask reaches a side of the window that is no side of the photo."""
    edges = mask[:, 0], mask[0], mask[:, -1], mask[-1]
    sides = zip(edges, window, (0, 0, *size_wh), strict=True)
    return any(edge.any() for edge, ours, photos in sides if ours != photos)
