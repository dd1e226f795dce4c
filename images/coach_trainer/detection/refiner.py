"""A small network that looks again at the pixels around each box, to move its edges and rescore it.

A ViT has one token for each 32 pixels, which places a box only roughly. This learns from random
crops, so it needs no frozen features and sees new ones at every step.
"""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from coach_pipeline.contract.recipes.detector import DetectorParams
from coach_trainer.detection.boxes import cxcywh_to_xyxy, iou_and_giou, xyxy_to_cxcywh
from coach_trainer.detection.losses import GIOU_WEIGHT, focal_loss
from coach_trainer.detection.views import Target

# How far to believe it: the share of its move that a box makes, and its weight in the score.
# Validation picks one, so on data where it learns nothing it does no harm.
TRUST_LEVELS = ((0.0, 0.0), (0.0, 0.4), (1.0, 0.4), (1.0, 0.75))
RATE_FACTOR = 7  # It starts from nothing, unlike the rest.

_CROP, _CONTEXT = 32, 1.5  # A crop's side in pixels, and as a multiple of its box's.
_WIDTH, _HIDDEN = 16, 128
_STEP = 0.2  # An output of 1 moves a box by this share of its size.
_JITTER, _MAX_JITTER = 0.15, 0.4
_FINDS_IT = 0.35  # A box with this IoU is moved onto the object; one with less is background.
_MIN_SIZE = 1e-3


def _convolution(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU()]


class Refiner(nn.Module):
    trust: Tensor
    codes: Tensor
    known: Tensor

    def __init__(self, params: DetectorParams, crops: int) -> None:
        super().__init__()
        self._crops = crops
        self._flips = bool(params.horizontal_flips), bool(params.vertical_flips)
        self.body = nn.Sequential(
            *_convolution(3, _WIDTH, 2),
            *_convolution(_WIDTH, 2 * _WIDTH, 2),
            *_convolution(2 * _WIDTH, 2 * _WIDTH, 1),
            *_convolution(2 * _WIDTH, 4 * _WIDTH, 2),
            nn.Flatten(),
            nn.Linear(4 * _WIDTH * (_CROP // 8) ** 2, _HIDDEN),
        )
        self.size = nn.Linear(2, _HIDDEN)
        self.move, self.describe = nn.Linear(_HIDDEN, 4), nn.Linear(_HIDDEN, _HIDDEN)
        for weight in (*self.move.parameters(), *self.describe.parameters()):
            nn.init.zeros_(weight)
        self.register_buffer("trust", torch.tensor(TRUST_LEVELS[0]))

    def learn_classes(self, prompts: Sequence[str], features: Tensor) -> None:
        """Give each class a fixed random direction, so the weights fit any other set of classes."""
        seeds = (torch.Generator().manual_seed(zlib.crc32(p.encode())) for p in prompts)
        codes = torch.stack([torch.randn(_HIDDEN, generator=seed).sign() for seed in seeds])
        self.register_buffer("codes", codes.to(features.device) / _HIDDEN, persistent=False)
        self.register_buffer("known", features, persistent=False)

    def forward(
        self, images: Tensor, boxes: Tensor, signs: Tensor | float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return moved boxes and each class's logit. A sign of -1 flips a crop on that axis."""
        centres, sizes = xyxy_to_cxcywh(boxes).split(2, dim=-1)
        sizes = sizes.clamp(min=_MIN_SIZE)
        hidden = self.body(_crops(images, centres, _CONTEXT * sizes * signs))
        hidden = (hidden.unflatten(0, (-1, boxes.shape[1])) + self.size(sizes.log() + 2)).relu()
        with torch.autocast(boxes.device.type, enabled=False):
            shift, growth = (_STEP * self.move(hidden.float())).clamp(-1, 1).split(2, dim=-1)
            moved = torch.cat([centres + shift * sizes * signs, sizes * growth.exp()], dim=-1)
            return cxcywh_to_xyxy(moved), self.describe(hidden.float()) @ self.codes.T - 1

    def opinion(
        self, images: Tensor, boxes: Tensor, scores: Tensor, prompt_features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return its boxes and scores. A prompt that is none of its classes keeps its score."""
        moved, logits = self(images, boxes)
        similarity, nearest = (prompt_features @ self.known.T).max(dim=1)
        return moved, torch.where(similarity > 0.9999, logits.sigmoid()[..., nearest], scores)

    def losses(
        self, images: Tensor, found: Tensor, confidence: Tensor, targets: Sequence[Target]
    ) -> dict[str, Tensor]:
        """Return its loss terms. `found` holds the detector's boxes, whose mistakes it learns."""
        boxes = torch.stack(list(map(self._draw_boxes, found, confidence, targets)))
        flips = torch.rand_like(boxes[..., :2]) < boxes.new_tensor(self._flips) / 2
        moved, logits = self(images, boxes, 1 - 2 * flips.float())
        wanted = torch.zeros_like(logits)
        misses = [moved.new_zeros(0)]
        for image, target in enumerate(targets):
            if len(target.boxes):
                overlap, nearest = iou_and_giou(boxes[image, :, None], target.boxes)[0].max(dim=1)
                (rows,) = (overlap > _FINDS_IT).nonzero(as_tuple=True)
                iou, giou = iou_and_giou(moved[image, rows], target.boxes[nearest[rows]])
                wanted[image, rows, target.labels[nearest[rows]]] = iou.detach()
                misses.append(1 - giou)
        missed = torch.cat(misses)
        count = max(len(missed), self._crops)
        return {
            "refined_box": GIOU_WEIGHT * missed.sum() / count,
            "refined_class": focal_loss(logits, wanted).sum() / count,
        }

    def _draw_boxes(self, found: Tensor, confidence: Tensor, target: Target) -> Tensor:
        """Draw mostly shaken labels, with rare classes favoured, then the detector's own boxes."""
        count = self._crops * 5 // 8 if len(target.boxes) else 0
        own = torch.multinomial(confidence.nan_to_num(0) + 0.01, self._crops - count, True)
        if not count:
            return found[own]
        rarity = target.labels.bincount()[target.labels] ** -0.5
        labelled = target.boxes[torch.multinomial(rarity, count, True)]
        reach = _JITTER * torch.rand_like(labelled[:, :1]).sqrt()
        shake = (torch.randn_like(labelled) * reach).clamp(-_MAX_JITTER, _MAX_JITTER)
        sizes = (labelled[:, 2:] - labelled[:, :2]).repeat(1, 2)
        return torch.cat([labelled + shake * sizes, found[own]])


def _crops(images: Tensor, centres: Tensor, extents: Tensor) -> Tensor:
    """Cut (batch x boxes, 3, crop, crop) from uint8 (batch, size, size, 3)."""
    steps = (torch.arange(_CROP, device=images.device) + 0.5) / _CROP - 0.5
    across, down = torch.meshgrid(steps, steps, indexing="xy")
    ones = torch.ones_like(across)
    axes = torch.eye(2, device=images.device).repeat(2, 1)
    lattice = (torch.stack([ones, ones, across, down])[..., None] * axes[:, None, None]).flatten(1)
    # As one product, since ONNX Runtime broadcasts slowly over a last axis of two.
    with torch.autocast(images.device.type, enabled=False):
        grid = (torch.cat([2 * centres - 1, 2 * extents], dim=-1) @ lattice).unflatten(2, (-1, 2))
    pixels = images.float().permute(0, 3, 1, 2) / 64 - 2
    crops = functional.grid_sample(pixels, grid, align_corners=False).transpose(1, 2)
    crops = crops.reshape(-1, 3, _CROP, _CROP)
    # oneDNN's convolutions are faster this way round, and ONNX has no such notion.
    is_traced = torch.compiler.is_exporting()
    return crops if is_traced else crops.contiguous(memory_format=torch.channels_last)


def blend(
    trust: Tensor, first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Blend the detector's boxes and scores with the refiner's."""
    boxes = first[0] + trust[0] * (second[0] - first[0])
    return boxes, first[1] ** (1 - trust[1]) * second[1] ** trust[1]
