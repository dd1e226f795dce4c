"""What the model sees of each view, and its frozen layers' output, each computed only once."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from coach_pipeline.contract.labels import Sample
from coach_pipeline.contract.recipes.detector import DetectorParams
from coach_runtime.storage import json_sha256
from coach_trainer.cache import open_store
from coach_trainer.detection.model import Detector
from coach_trainer.detection.views import View
from coach_trainer.job import Session
from coach_trainer.precision import Int8Linears, autocast, low_precision

FORMAT_VERSION = 2


@dataclass
class CachedView:
    """One view of one image."""

    key: str
    pixels: NDArray[np.uint8]
    features: NDArray[Any] | None


class FeatureCache:
    def __init__(self, model: Detector, params: DetectorParams, session: Session) -> None:
        self._model = model
        self._device = session.device
        self._host_root = session.host_root
        self._last_opened: tuple[str, Image.Image] | None = None
        self._store = open_store(session)
        dtype = low_precision(params, model)
        self._precision: AbstractContextManager[object] = autocast(self._device, dtype)
        self.precision = str(dtype or torch.float32).removeprefix("torch.")
        if params.int8_features and self._device.type == "cpu" and Int8Linears.work_here():
            self._precision = Int8Linears()
            self.precision = "int8"
        self._of_pixels = [FORMAT_VERSION, model.preprocessing.as_dict()]
        self._of_features = [session.job.base and session.job.base.sha256, model.cut_point]

    def lacking(self, views: Iterable[tuple[Sample, View]]) -> list[tuple[Sample, View]]:
        """Return the views not yet stored. Mark the others as in use, so nothing evicts them."""
        if not self._model.cut_point:
            return []
        return [one for one in views if not all([*map(self._store.keep, self._keys(*one))])]

    def fill(self, views: Iterable[tuple[Sample, View]]) -> None:
        """Compute and store the views' features, decoding each batch during the one before."""
        batches = self._batches(iter(views))
        with ThreadPoolExecutor(1) as pool:
            coming = pool.submit(next, batches, list[CachedView]())
            while (batch := coming.result()) and not self._store.is_full:
                coming = pool.submit(next, batches, list[CachedView]())
                self._compute(batch)

    def look(self, sample: Sample, view: View) -> CachedView:
        """Load a view's pixels, and its features if they are stored. Safe from any thread."""
        of_pixels, of_features = self._keys(sample, view)
        pixels = self._store.get(of_pixels)
        if pixels is None:
            pixels = self._model.preprocessing.apply(view.of_image(self._open(sample)))
            self._store.put(of_pixels, pixels)
        return CachedView(of_features, pixels, self._store.get(of_features))

    def pixels(self, batch: Sequence[CachedView]) -> Tensor:
        return torch.from_numpy(np.stack([seen.pixels for seen in batch])).to(self._device)

    def features(self, batch: Sequence[CachedView]) -> Tensor:
        if not self._model.cut_point:
            return self.pixels(batch).float()
        self._compute(batch)
        stacked = np.stack([np.asarray(seen.features) for seen in batch])
        return torch.from_numpy(stacked).to(self._device).float()

    def _open(self, sample: Sample) -> Image.Image:
        """Decode an image once for all its tiles and views, which come together."""
        last = self._last_opened
        if not last or last[0] != sample.sha256:
            last = self._last_opened = sample.sha256, sample.open(self._host_root)
        return last[1]

    def _batches(self, views: Iterator[tuple[Sample, View]]) -> Iterator[list[CachedView]]:
        while batch := list(islice(views, self._model.inference_batch_size)):
            yield [self.look(*one) for one in batch]

    def _keys(self, sample: Sample, view: View) -> tuple[str, str]:
        of_pixels = json_sha256([self._of_pixels, sample.pixels_key, astuple(view)])
        return of_pixels, json_sha256([of_pixels, self._of_features, self.precision])

    @torch.no_grad()
    def _compute(self, batch: Sequence[CachedView]) -> None:
        lacking = iter([seen for seen in batch if seen.features is None])
        while some := list(islice(lacking, self._model.inference_batch_size)):
            with autocast(self._device, None), self._precision:
                computed = self._model.frozen_features(self.pixels(some)).float()
            for seen, features in zip(some, computed, strict=True):
                # Halved whether stored or not, so that a result never depends on the cache.
                halved = features.half()
                seen.features = (halved if halved.isfinite().all() else features).cpu().numpy()
                self._store.put(seen.key, seen.features)
