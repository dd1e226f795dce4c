"""What `anomaly` and `classifier` share: frozen DINOv2 patch features, and the export."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Dinov2Model

from coach_pipeline.contract import reference
from coach_pipeline.contract.cross_validation import CrossValidation, HeldOut
from coach_pipeline.contract.labels import Sample, SortedImages
from coach_pipeline.contract.recipes.patches import PatchParams
from coach_runtime import files
from coach_runtime.images.contrast import CHANNELS
from coach_runtime.images.detections import EMBEDDING
from coach_runtime.models.patch_graph import MAX_EXAMPLES, CroppedGrid, InspectorDescription
from coach_runtime.storage import json_sha256
from coach_trainer.anomaly.head import Features
from coach_trainer.cache import open_store
from coach_trainer.export.image_graph import export_graph, rewrites_for
from coach_trainer.export.precisions import to_int8_by_token
from coach_trainer.job import FittedTrainer, Session
from coach_trainer.precision import round_weight
from coach_trainer.pretrained import IMAGENET, load_pretrained, normalise

FORMAT_VERSION = 5


class PatchFeatures(nn.Module):
    """Frozen DINOv2, for images of any shape, up to the deepest layer that is read."""

    def __init__(self, pretrained: Dinov2Model, depths: Sequence[float]) -> None:
        super().__init__()
        layers = pretrained.encoder.layer
        self._read = [math.ceil(depth * len(layers)) - 1 for depth in depths]
        self.embeddings = pretrained.embeddings
        self.layers = layers[: max(self._read) + 1]
        self.patch: int = self.embeddings.patch_embeddings.projection.stride[0]
        self.width: int = pretrained.config.hidden_size
        # So that the graph can store them in a quarter of the space, and still match exactly.
        for linear in self.layers.modules():
            if isinstance(linear, nn.Linear):
                integers, scales = round_weight(linear.weight)
                linear.weight.copy_(integers * scales[:, None])

    def forward(self, tiles: Tensor) -> list[Tensor]:
        """Map uint8 (down, across, height, width, 3) to (rows, columns, width) for each depth."""
        down, across = tiles.shape[:2]
        # Cast first: TensorRT takes uint8 only as a graph's input.
        pixels = normalise(tiles.float().flatten(0, 1), *IMAGENET)
        patches = self.embeddings.patch_embeddings.projection(pixels)
        batch, _, rows, columns = patches.shape
        known = self.embeddings.position_embeddings
        first = (self.embeddings.cls_token + known[:, :1]).expand(batch, -1, -1)
        places = _resampled(known[0, 1:], rows, columns)
        tokens = torch.cat([first, patches.flatten(2).mT + places], dim=1)
        outputs = []
        for layer in self.layers:
            tokens = layer(tokens)
            outputs.append(tokens)
        features = []
        for number in self._read:
            normal = functional.layer_norm(outputs[number][:, 1:].float(), [self.width])
            by_tile = normal.reshape(down, across, rows, columns, self.width).transpose(1, 2)
            features.append(by_tile.reshape(down * rows, across * columns, self.width))
        return features


class PatchModel(nn.Module, ABC):
    outputs: tuple[str, ...]  # The embedding follows them.

    def __init__(self, backbone: PatchFeatures) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, tiles: Tensor, contrast: Tensor, examples: Tensor) -> tuple[Tensor, ...]:
        return self.head(self.backbone(tiles), contrast, examples)

    @abstractmethod
    def head(self, layers: list[Tensor], contrast: Tensor, examples: Tensor) -> tuple[Tensor, ...]:
        """Map the backbone's features to the graph's outputs, each for a batch of one."""


class PatchTrainer(FittedTrainer):
    model: PatchModel
    params: PatchParams
    depths: tuple[float, ...]  # Of the layers that the model reads.

    def __init__(self, session: Session) -> None:
        self.session = session
        self.params = PatchParams.of_job(session.job.params)
        splits = SortedImages.read(session.run / files.DATASET).splits
        self.train = splits["train"]
        self.valid = splits["valid"]
        assert self.params.image_size, "the host chooses it"
        backbone = PatchFeatures(load_pretrained(Dinov2Model, session), self.depths)
        crop = self.params.crop_in_shares(self.train.usual_size)
        self.grid = CroppedGrid(self.params.image_size, backbone.patch, crop)
        self.patches = (self.grid.size // self.grid.patch) ** 2  # About so many in an image.
        self.model = self.build(backbone).to(session.device).eval()
        self._store = open_store(session)

    @abstractmethod
    def build(self, backbone: PatchFeatures) -> PatchModel: ...

    @abstractmethod
    def describe(self) -> InspectorDescription: ...

    def good_valid_rows(self) -> list[int]:
        return [row for row, s in enumerate(self.valid.samples) if not self.valid.is_faulty(s)]

    def keep_scores(self, images: list[HeldOut]) -> None:
        """Write the held-out scores, from which the host chooses the threshold."""
        CrossValidation(images=images).write(self.session.run / files.CROSS_VALIDATION)
        self.session.announce(files.CROSS_VALIDATION)

    @torch.no_grad()
    def export(self) -> dict[str, Any]:
        model = self.model
        description = self.describe()
        first = self.valid.samples[: reference.IMAGES]
        calls = [description.inputs(sample.open(self.session.host_root)) for sample in first]
        rewrites = rewrites_for(self.session)
        if "int8" in rewrites:
            rewrites["int8"] = to_int8_by_token
        # No axis has the length 1, which a trace would fix.
        side = math.isqrt(self.patches)
        pixels = side * self.grid.patch
        tiles = torch.zeros(2, 2, pixels, pixels, 3, dtype=torch.uint8)
        traced = {
            "tiles": (tiles, "down across height width"),
            "contrast": (torch.zeros(4 * side**2, CHANNELS, dtype=torch.uint8), "patches"),
            "examples": (torch.zeros(MAX_EXAMPLES), None),
        }
        outputs = *model.outputs, EMBEDDING
        export_graph(self.session, model, model.forward, calls, traced, outputs, rewrites)
        return description.as_fields()

    def anomaly_features(self, sample: Sample) -> Features:
        return Features.of(*self.features(sample))

    @torch.no_grad()
    def features(self, sample: Sample) -> tuple[list[Tensor], Tensor]:
        """Return the image's features at each depth, and its local contrast."""
        base = self.session.job.base
        origin = [FORMAT_VERSION, base and base.sha256, self.depths, vars(self.grid)]
        key = json_sha256(["patches", *origin, sample.pixels_key])
        stored = self._store.get(key)
        if stored is None:
            inputs = self.grid.inputs(sample.open(self.session.host_root))
            tiles = torch.from_numpy(inputs["tiles"]).to(self.session.device)
            computed = torch.cat(self.model.backbone(tiles), dim=2).cpu().numpy()
            contrast = inputs["contrast"].reshape(*computed.shape[:2], CHANNELS)
            # Halved whether stored or not, so that a result never depends on the cache.
            stored = np.concatenate([computed, contrast], axis=2, dtype=np.float16)
            self._store.put(key, stored)
        joined = torch.from_numpy(stored).to(self.session.device).float()
        layers = joined[..., :-CHANNELS].chunk(len(self.depths), dim=2)
        return list(layers), joined[..., -CHANNELS:].flatten(0, 1)


def _resampled(square: Tensor, rows: int, columns: int) -> Tensor:
    """Resample a square grid's (places, width) bicubically, as transformers does.

    It takes two products, since ONNX Runtime's Resize would take a quarter of the model's time.
    """
    side = math.isqrt(len(square))
    identity = torch.eye(side, device=square.device)[None, None]
    down, across = (
        functional.interpolate(identity, (count, side), mode="bicubic")[0, 0]
        for count in (rows, columns)
    )
    by_row = (down @ square.reshape(side, -1)).unflatten(1, (side, -1))
    return torch.matmul(across, by_row).flatten(0, 1)


def unit_length(layers: Sequence[Tensor]) -> Tensor:
    """Join layers' features, and scale each patch's to the length 1."""
    joined = torch.cat(list(layers), dim=-1)
    return joined / math.sqrt(joined.shape[-1])
