"""Exports the stored runs of `anomaly` from before its revision 4, which had one plain bank."""

from typing import Any

import torch
from torch import Tensor

from coach_runtime.errors import ModelError
from coach_runtime.models.patch_graph import InspectorDescription
from coach_trainer.anomaly.bank import closeness, distances
from coach_trainer.anomaly.scores import worst
from coach_trainer.patches import PatchFeatures, PatchModel, PatchTrainer, unit_length

_BANK, _AXES, _WORST_PATCHES = 6144, 192, 4


class PlainBank(PatchModel):
    outputs = ("score", "heatmap")
    mean: Tensor
    axes: Tensor
    bank: Tensor

    def __init__(self, backbone: PatchFeatures) -> None:
        super().__init__(backbone)
        axes = min(_AXES, backbone.width)
        self.register_buffer("mean", torch.zeros(2 * backbone.width))
        self.register_buffer("axes", torch.zeros(2 * backbone.width, axes))
        self.register_buffer("bank", torch.zeros(axes, _BANK))

    def head(self, layers: list[Tensor], contrast: Tensor, examples: Tensor) -> tuple[Tensor, ...]:
        centred = (unit_length(layers) - self.mean).flatten(0, 1)
        closest = closeness(centred @ self.axes, self.bank).amax(dim=1)
        heat = (distances(centred, closest) / 2).clamp(max=1)[None]
        heatmap = heat.reshape(1, *layers[0].shape[:2])
        return worst(heat, _WORST_PATCHES), heatmap, centred.mean(dim=0)[None]


class PlainBankTrainer(PatchTrainer):
    depths = (3 / 4, 1)
    retired_weights = ("suspects",)

    def build(self, backbone: PatchFeatures) -> PlainBank:
        return PlainBank(backbone)

    def fit(self) -> dict[str, Any]:
        raise ModelError("This job is from an earlier release. Start a new run.")

    def describe(self) -> InspectorDescription:
        return InspectorDescription(self.grid, self.train.good, self.train.good)
