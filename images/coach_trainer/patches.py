"""What `anomaly` and `classifier` share: frozen DINOv2 patch features, and their principal axes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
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
from coach_trainer.export.image_graph import export_image_graph, rewrites_for
from coach_trainer.export.precisions import to_int8
from coach_trainer.job import FittedTrainer, Session
from coach_trainer.precision import round_weight
from coach_trainer.pretrained import IMAGENET, load_pretrained, normalise

FORMAT_VERSION = 2
_AXES = 192
# The share of the layers that int8 leaves alone. On a plain background, rounding in the first ones
# moves a patch as far as a defect does.
_EXACT_DEPTH = 0.25
_PATCH_STEP = 4  # Every so many patches are enough to find the axes.
_DEPTHS = (0.75, 1)  # Of the layers whose outputs are joined: 9 and 12 of twelve.
_CELLS = 12  # Along each side of an image's outline.
_NEAR_DUPLICATE = 0.5  # Two parts in one fixture mostly correlate by less.
_ROWS_AT_ONCE = 512


class PatchFeatures(nn.Module):
    """Frozen DINOv2, for images of any shape."""

    def __init__(self, pretrained: Dinov2Model) -> None:
        super().__init__()
        self.embeddings = pretrained.embeddings
        self.layers = pretrained.encoder.layer
        self.patch: int = self.embeddings.patch_embeddings.projection.stride[0]
        self.width: int = len(_DEPTHS) * pretrained.config.hidden_size
        # So that the graph can store them in a quarter of the space, and still match exactly.
        for linear in self.layers.modules():
            if isinstance(linear, nn.Linear):
                integers, scales = round_weight(linear.weight)
                linear.weight.copy_(integers * scales[:, None])

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 (batch, height, width, 3) to unit vectors (batch, rows, columns, width)."""
        patches = self.embeddings.patch_embeddings.projection(normalise(images, *IMAGENET))
        batch, _, rows, columns = patches.shape
        # As transformers does, but with no branch on the shape, which an export would fix.
        known = self.embeddings.position_embeddings
        side = math.isqrt(known.shape[1] - 1)
        grid = known[:, 1:].mT.unflatten(2, (side, side))
        places = functional.interpolate(grid, (rows, columns), mode="bicubic")
        first = (self.embeddings.cls_token + known[:, :1]).expand(batch, -1, -1)
        tokens = torch.cat([first, (patches + places).flatten(2).mT], dim=1)
        outputs = []
        for layer in self.layers:
            tokens = layer(tokens)
            outputs.append(tokens)
        chosen = (outputs[math.ceil(depth * len(outputs)) - 1][:, 1:].float() for depth in _DEPTHS)
        joined = torch.cat([functional.layer_norm(x, x.shape[-1:]) for x in chosen], dim=-1)
        return joined.reshape(batch, rows, columns, self.width) / math.sqrt(self.width)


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
        """Map (batch, rows, columns, width) to the graph's outputs, but for the embedding."""


class PatchTrainer(FittedTrainer):
    model: PatchModel
    params: PatchParams
    retired_weights = ("suspects",)

    def __init__(self, session: Session) -> None:
        self.session = session
        self.params = PatchParams.of_job(session.job.params)
        splits = SortedImages.read(session.run / files.DATASET).splits
        self.train, self.valid = splits["train"], splits["valid"]
        backbone = PatchFeatures(load_pretrained(Dinov2Model, session))
        self.model = self.build(backbone).to(session.device).eval()
        self._grid = PatchGrid(self.params.image_size, backbone.patch)
        self._store = open_store(session)

    @abstractmethod
    def build(self, backbone: PatchFeatures) -> PatchModel: ...

    def find_axes(self, samples: Sequence[Sample]) -> None:
        """Find the principal axes in one pass, so that memory does not grow with the images."""
        model = self.model
        count = 0
        total = torch.zeros_like(model.mean, dtype=torch.float64)
        products = torch.outer(total, total)
        for sample in self.session.track("Computing frozen features", samples):
            patches = self._features(sample).flatten(0, 1)[::_PATCH_STEP]
            count += len(patches)
            total += patches.sum(dim=0)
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
        model = self.model
        images = [self._pixels(sample) for sample in self.valid.samples[: reference.IMAGES]]
        rewrites = rewrites_for(self.session)
        if "int8" in rewrites:
            exact_layers = int(_EXACT_DEPTH * len(model.backbone.layers))
            rewrites["int8"] = partial(to_int8, exact_layers=exact_layers)
        outputs = *model.outputs, EMBEDDING
        export_image_graph(
            self.session, model, model.forward, images, outputs, rewrites, "batch height width"
        )
        return self.describe(self._grid).as_fields()

    def describe(self, grid: PatchGrid) -> InspectorDescription:
        return InspectorDescription(grid, self.train.classes, self.train.good)

    def _pixels(self, sample: Sample) -> NDArray[np.uint8]:
        return self._grid.apply(sample.open(self.session.host_root))

    @torch.no_grad()
    def _features(self, sample: Sample) -> Tensor:
        base = self.session.job.base
        device = self.session.device
        origin = [FORMAT_VERSION, base and base.sha256, vars(self._grid)]
        key = json_sha256(["patches", *origin, sample.pixels_key])
        features = self._store.get(key)
        if features is None:
            computed = self.model.backbone(torch.from_numpy(self._pixels(sample))[None].to(device))
            # Halved whether stored or not, so that a result never depends on the cache.
            features = computed[0].half().cpu().numpy()
            self._store.put(key, features)
        return torch.from_numpy(features).to(device).float()


def outline(patches: Tensor) -> Tensor:
    """Pool (rows, columns, width) to one vector that keeps where each feature lies."""
    return functional.adaptive_avg_pool2d(patches.permute(2, 0, 1), _CELLS).flatten().half()


def near_duplicates(outlines: Sequence[Tensor]) -> list[list[int]]:
    """Return each image's near-duplicates, the nearest first.

    What all the images share is taken away first, or under a fixed camera all would be alike.
    """
    blocks = torch.stack(list(outlines)).split(_ROWS_AT_ONCE)
    mean = torch.stack([block.float().sum(dim=0) for block in blocks]).sum(dim=0) / len(outlines)

    def unit(block: Tensor) -> Tensor:
        return functional.normalize(block.float() - mean)

    found: list[list[int]] = []
    for block in map(unit, blocks):
        for similarity in torch.cat([block @ unit(others).T for others in blocks], dim=1):
            similarity[len(found)] = 0
            count = int((similarity > _NEAR_DUPLICATE).sum())
            found.append(similarity.topk(count).indices.tolist())
    return found
