"""Frozen DINOv2, for images of any shape."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import Dinov2Model

from coach_trainer.pretrained.int8 import round_weight
from coach_trainer.pretrained.pixels import IMAGENET, normalise

_DEPTHS = (0.75, 1)  # Of the layers whose outputs are joined: 9 and 12 of twelve.


class PatchFeatures(nn.Module):
    def __init__(self, pretrained: Dinov2Model) -> None:
        super().__init__()
        self.embeddings, self.layers = pretrained.embeddings, pretrained.encoder.layer
        self.patch: int = self.embeddings.patch_embeddings.projection.stride[0]
        self.width: int = len(_DEPTHS) * pretrained.config.hidden_size
        # So that the graph can store them in a quarter of the space, and still match exactly.
        for linear in self.layers.modules():
            if isinstance(linear, nn.Linear):
                integers, scales = round_weight(linear.weight)
                linear.weight.copy_(integers * scales[:, None])

    def forward(self, images: Tensor) -> Tensor:
        """From uint8 (batch, height, width, 3) to (batch, rows, columns, width), of unit length."""
        patches = self.embeddings.patch_embeddings.projection(normalise(images, *IMAGENET))
        batch, _, rows, columns = patches.shape
        # As transformers does, but with no branch on the shape, which an export would fix.
        known = self.embeddings.position_embeddings
        side = math.isqrt(known.shape[1] - 1)
        grid = known[:, 1:].mT.unflatten(2, (side, side))
        places = functional.interpolate(grid, (rows, columns), mode="bicubic")
        first = (self.embeddings.cls_token + known[:, :1]).expand(batch, -1, -1)
        tokens, outputs = torch.cat([first, (patches + places).flatten(2).mT], dim=1), []
        for layer in self.layers:
            outputs.append(tokens := layer(tokens))
        chosen = (outputs[math.ceil(depth * len(outputs)) - 1][:, 1:].float() for depth in _DEPTHS)
        joined = torch.cat([functional.layer_norm(x, x.shape[-1:]) for x in chosen], dim=-1)
        return joined.reshape(batch, rows, columns, self.width) / math.sqrt(self.width)
