"""The frozen layers' output, kept on disk by content so that it is computed only once."""

import shutil
from collections.abc import Sequence
from dataclasses import astuple
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from coach_pipeline.contract.events import Warned
from coach_pipeline.contract.files import atomically, json_sha256
from coach_pipeline.contract.labels import Sample
from coach_pipeline.contract.params import Params
from coach_trainer.detection.model import Detector
from coach_trainer.detection.views import View
from coach_trainer.loop.optimiser import autocast
from coach_trainer.session import Session

FORMAT_VERSION = 1
SPARE_DISK_BYTES = 5 * 10**9  # Left for checkpoints and the export.


def pixels(model: Detector, session: Session, sample: Sample, views: Sequence[View]) -> Tensor:
    image = sample.open(session.host_root)
    stack = np.stack([model.preprocessing.apply(view.of_image(image)) for view in views])
    return torch.from_numpy(stack).to(session.device)


class FeatureCache:
    def __init__(self, model: Detector, params: Params, session: Session) -> None:
        self._model, self._params, self._session = model, params, session
        recipe = [
            FORMAT_VERSION,
            session.job.base and session.job.base.sha256,
            model.preprocessing.model_dump(),
            model.cut_point,
            session.device.type == "cuda" and params.mixed_precision,
        ]
        self._folder = session.cache / "features" / json_sha256(recipe)[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        self._storing = model.cut_point is not None

    def fill(self, sample: Sample, views: Sequence[View]) -> None:
        missing = [view for view in views if not self._path(sample, view).exists()]
        if missing and self._storing:
            self._compute(sample, missing)

    def get(self, sample: Sample, view: View) -> Tensor:
        try:
            features = torch.from_numpy(np.load(self._path(sample, view)))
        except (OSError, ValueError, EOFError):  # Never stored, or damaged since.
            features = self._compute(sample, [view])[0]
        return features.to(self._session.device).float()

    def _path(self, sample: Sample, view: View) -> Path:
        return self._folder / f"{json_sha256([sample.sha256, astuple(view)])[:32]}.npy"

    @torch.no_grad()
    def _compute(self, sample: Sample, views: Sequence[View]) -> Tensor:
        images = pixels(self._model, self._session, sample, views)
        with autocast(self._params, self._session.device):
            batches = images.split(self._model.inference_batch_size)
            features = torch.cat([self._model.frozen_features(batch) for batch in batches])
        # Halved whether stored or not, so that a result never depends on the cache's state.
        if self._model.cut_point and (halved := features.half()).isfinite().all():
            features = halved
        for view, one in zip(views, features, strict=True):
            self._store(self._path(sample, view), one)
        return features

    def _store(self, path: Path, features: Tensor) -> None:
        if self._storing and shutil.disk_usage(self._folder).free < SPARE_DISK_BYTES:
            self._storing = False
            message = "The disk is nearly full, so features are now recomputed at each epoch."
            self._session.emit(Warned(message=message))
        if self._storing:
            with atomically(path) as partial, partial.open("wb") as file:
                np.save(file, features.cpu().numpy())
