"""Computes and caches patch features, and exports a head that is fitted to them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import Dinov2Model

from coach_pipeline.contract import reference
from coach_pipeline.contract.cross_validation import CrossValidation, HeldOut
from coach_pipeline.contract.labels import Sample, SortedImages
from coach_pipeline.contract.recipes.patches import PatchParams
from coach_runtime import files
from coach_runtime.images.detections import EMBEDDING
from coach_runtime.models.patch_graph import InspectorDescription, PatchGrid
from coach_runtime.storage import json_sha256
from coach_trainer.cache import open_store
from coach_trainer.export.image_graph import export_image_graph, precisions_of
from coach_trainer.export.precisions import REWRITES, to_int8
from coach_trainer.job.session import FittedTrainer, Session
from coach_trainer.pretrained.dinov2 import PatchFeatures
from coach_trainer.pretrained.loading import load_pretrained

FORMAT_VERSION = 2
_AXES = 192
# The share of the layers that int8 leaves alone. On a plain background, rounding in the first ones
# moves a patch as far as a defect does.
_EXACT_DEPTH = 0.25
_PATCH_STEP = 4  # Every so many patches are enough to find the axes.


class PatchModel(nn.Module, ABC):
    outputs: tuple[str, ...]
    mean: Tensor
    axes: Tensor  # (width, axes)

    def __init__(self, backbone: PatchFeatures) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("mean", torch.zeros(backbone.width))
        self.register_buffer("axes", torch.zeros(backbone.width, min(_AXES, backbone.width // 2)))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        centred = self.backbone(images) - self.mean
        return *self.head(centred), centred.mean(dim=(1, 2))

    @abstractmethod
    def head(self, centred: Tensor) -> tuple[Tensor, ...]:
        """From (batch, rows, columns, width) to the graph's outputs, but for the embedding."""


class PatchTrainer(FittedTrainer):
    model: PatchModel
    params: PatchParams
    retired_weights = ("suspects",)

    def __init__(self, session: Session) -> None:
        self.params, self.session = PatchParams.of_job(session.job.params), session
        splits = SortedImages.read(session.run / files.DATASET).splits
        self.train, self.valid = splits["train"], splits["valid"]
        backbone = PatchFeatures(load_pretrained(Dinov2Model, session))
        self.model = self.build(backbone).to(session.device).eval()
        self._grid = PatchGrid(self.params.image_size, backbone.patch)
        self._store = open_store(session)

    @abstractmethod
    def build(self, backbone: PatchFeatures) -> PatchModel: ...

    def find_axes(self, samples: Sequence[Sample]) -> None:
        """In one pass, so that memory does not grow with the images."""
        model, count = self.model, 0
        total = torch.zeros_like(model.mean, dtype=torch.float64)
        products = torch.outer(total, total)
        for sample in self.session.track("Computing frozen features", samples):
            patches = self._features(sample).flatten(0, 1)[::_PATCH_STEP]
            total, count = total + patches.sum(dim=0), count + len(patches)
            products += patches.T @ patches
        mean = total / count
        _, axes = torch.linalg.eigh((products / count - torch.outer(mean, mean)).cpu())
        model.mean.copy_(mean)
        model.axes.copy_(axes.flip(1)[:, : model.axes.shape[1]])

    def centred(self, samples: Iterable[Sample]) -> Iterator[Tensor]:
        """Yield each image's (rows, columns, width)."""
        return (self._features(sample) - self.model.mean for sample in samples)

    def good_valid_rows(self) -> list[int]:
        return [row for row, s in enumerate(self.valid.samples) if not self.valid.is_faulty(s)]

    def keep_scores(self, images: list[HeldOut]) -> None:
        """Write the held-out scores, from which the host chooses the threshold."""
        CrossValidation(images=images).write(self.session.run / files.CROSS_VALIDATION)
        self.session.announce(files.CROSS_VALIDATION)

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        model, session = self.model, self.session
        images = [self._pixels(sample) for sample in self.valid.samples[: reference.IMAGES]]
        rewrites = {name: REWRITES[name] for name in precisions_of(session)}
        if "int8" in rewrites:
            exact_layers = int(_EXACT_DEPTH * len(model.backbone.layers))
            rewrites["int8"] = partial(to_int8, exact_layers=exact_layers)
        outputs = *model.outputs, EMBEDDING
        export_image_graph(
            session, model, model.forward, images, outputs, rewrites, "batch height width"
        )
        return self.describe(self._grid).as_fields()

    def describe(self, grid: PatchGrid) -> InspectorDescription:
        return InspectorDescription(grid, self.train.classes, self.train.good)

    def _pixels(self, sample: Sample) -> NDArray[np.uint8]:
        return self._grid.apply(sample.open(self.session.host_root))

    @torch.no_grad()
    def _features(self, sample: Sample) -> Tensor:
        base, device = self.session.job.base, self.session.device
        origin = [FORMAT_VERSION, base and base.sha256, vars(self._grid)]
        key = json_sha256(["patches", *origin, sample.pixels_key])
        if (features := self._store.get(key)) is None:
            computed = self.model.backbone(torch.from_numpy(self._pixels(sample))[None].to(device))
            # Halved whether stored or not, so that a result never depends on the cache.
            self._store.put(key, features := computed[0].half().cpu().numpy())
        return torch.from_numpy(features).to(device).float()
