"""Computes and caches patch features, and exports a head that is fitted to them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import Dinov2Model

from coach_pipeline.contract import files, reference
from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.contract.recipes.patches import PatchParams
from coach_pipeline.vision.detections import EMBEDDING
from coach_pipeline.vision.labels import Sample, SortedImages
from coach_pipeline.vision.patch_grid import InspectorDescription, PatchGrid
from coach_trainer.cache import open_store
from coach_trainer.export.image_graph import export_image_graph, precisions_of
from coach_trainer.export.precisions import REWRITES
from coach_trainer.job.session import FittedTrainer, Session
from coach_trainer.pretrained.dinov2 import PatchFeatures
from coach_trainer.pretrained.int8 import Int8Linears
from coach_trainer.pretrained.loading import load_pretrained

FORMAT_VERSION = 1
SUSPECTS = 12
_AXES = 192
_PATCH_STEP = 4  # Every so many patches are enough to find the axes.


class PatchModel(nn.Module, ABC):
    outputs: tuple[str, ...]
    mean: Tensor
    axes: Tensor  # (width, axes)
    suspects: Tensor  # The training images that fit least: row, score and class, or -1.

    def __init__(self, backbone: PatchFeatures) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("mean", torch.zeros(backbone.width))
        self.register_buffer("axes", torch.zeros(backbone.width, min(_AXES, backbone.width // 2)))
        self.register_buffer("suspects", torch.full((SUSPECTS, 3), -1.0))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        centred = self.backbone(images) - self.mean
        return *self.head(centred), centred.mean(dim=(1, 2))

    @abstractmethod
    def head(self, centred: Tensor) -> tuple[Tensor, ...]:
        """From (batch, rows, columns, width) to the graph's outputs, but for the embedding."""


class PatchTrainer(FittedTrainer):
    model: PatchModel
    params: PatchParams

    def __init__(self, session: Session) -> None:
        self.params, self.session = PatchParams.of_job(session.job.params), session
        splits = SortedImages.read(session.run / files.DATASET).splits
        self.train, self._valid = splits["train"], splits["valid"]
        backbone = PatchFeatures(load_pretrained(Dinov2Model, session))
        self.model = self.build(backbone).to(session.device).eval()
        self._grid = PatchGrid(self.params.image_size, backbone.patch)
        self._store = open_store(session)
        self._is_int8 = session.device.type == "cpu" and Int8Linears.work_here()
        self._precision: AbstractContextManager[object] = (
            Int8Linears() if self._is_int8 else nullcontext()
        )

    @abstractmethod
    def build(self, backbone: PatchFeatures) -> PatchModel: ...

    def find_axes(self, samples: Sequence[Sample]) -> None:
        """In one pass, so that memory does not grow with the images."""
        model, count = self.model, 0
        total = torch.zeros_like(model.mean, dtype=torch.float64)
        products = torch.outer(total, total)
        for sample in self.session.track("Computing frozen features", samples):
            patches = self._features(sample)[::_PATCH_STEP]
            total, count = total + patches.sum(dim=0), count + len(patches)
            products += patches.T @ patches
        mean = total / count
        _, axes = torch.linalg.eigh((products / count - torch.outer(mean, mean)).cpu())
        model.mean.copy_(mean)
        model.axes.copy_(axes.flip(1)[:, : model.axes.shape[1]])

    def centred(self, samples: Sequence[Sample]) -> Iterator[Tensor]:
        """Each image's (patches, width)."""
        return (self._features(sample) - self.model.mean for sample in samples)

    def keep_suspects(self, rows: Tensor, scores: Tensor, classes: Tensor) -> None:
        worst = scores.argsort(descending=True, stable=True)[:SUSPECTS]
        columns = [column.to(scores.device)[worst].float() for column in (rows, scores, classes)]
        self.model.suspects[: len(worst)] = torch.stack(columns, dim=1)

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        model, session, names = self.model, self.session, self.train.classes
        images = [self._pixels(sample) for sample in self._valid.samples[: reference.IMAGES]]
        rewrites = {name: REWRITES[name] for name in precisions_of(session)}
        outputs = *model.outputs, EMBEDDING
        export_image_graph(
            session, model, model.forward, images, outputs, rewrites, "batch height width"
        )
        suspects = [
            {"row": int(row), "score": round(score, 5), "class": names[int(label)]}
            for row, score, label in model.suspects.tolist()
            if row >= 0
        ]
        return self.describe(self._grid).as_fields() | {"suspects": suspects}

    def describe(self, grid: PatchGrid) -> InspectorDescription:
        return InspectorDescription(grid, self.train.classes, self.train.good)

    def _pixels(self, sample: Sample) -> NDArray[np.uint8]:
        return self._grid.apply(sample.open(self.session.host_root))

    @torch.no_grad()
    def _features(self, sample: Sample) -> Tensor:
        base, device = self.session.job.base, self.session.device
        origin = [FORMAT_VERSION, base and base.sha256, vars(self._grid), self._is_int8]
        key = json_sha256(["patches", *origin, sample.pixels_key])
        if (features := self._store.get(key)) is None:
            with self._precision:
                computed = self.model.backbone(
                    torch.from_numpy(self._pixels(sample))[None].to(device)
                )
            # Halved whether stored or not, so that a result never depends on the cache.
            self._store.put(key, features := computed.flatten(0, 2).half().cpu().numpy())
        return torch.from_numpy(features).to(device).float()
