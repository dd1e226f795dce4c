"""Scores each patch by its distance to the nearest good one, as PatchCore does.

Distances to the memory bank are taken along the principal axes alone, which keeps the bank small.
What lies off those axes is added, since good parts have little of it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from coach_pipeline.vision.patch_grid import InspectorDescription, PatchGrid
from coach_trainer.patches.trainer import PatchModel, PatchTrainer
from coach_trainer.pretrained.dinov2 import PatchFeatures

_BANK, _CANDIDATES = 6144, 100_000  # Patches.
_ROUNDS = 6
_WORST_PATCHES = 4  # An image's score is their mean.
_ROWS_AT_ONCE = 4096


class MemoryBank(PatchModel):
    outputs = ("score", "heatmap")
    bank: Tensor

    def __init__(self, backbone: PatchFeatures) -> None:
        super().__init__(backbone)
        self.register_buffer("bank", torch.zeros(self.axes.shape[1], _BANK))

    def head(self, centred: Tensor) -> tuple[Tensor, ...]:
        heatmap = self.distances(centred, self.bank)
        return _score(heatmap.flatten(1)), heatmap

    def distances(self, centred: Tensor, bank: Tensor) -> Tensor:
        """From 0 to 1, as features have unit length."""
        nearest = _gap(centred @ self.axes, bank)
        return ((centred.square().sum(dim=-1) + nearest).clamp(min=1e-6).sqrt() / 2).clamp(max=1)


def _gap(points: Tensor, bank: Tensor) -> Tensor:
    """Each point's squared distance to its nearest column, less its own squared length."""
    return -2 * (points @ bank - bank.square().sum(dim=0) / 2).amax(dim=-1)


def _score(distances: Tensor) -> Tensor:
    return distances.topk(_WORST_PATCHES).values.mean(dim=-1)


class AnomalyTrainer(PatchTrainer):
    model: MemoryBank

    def build(self, backbone: PatchFeatures) -> MemoryBank:
        return MemoryBank(backbone)

    @torch.no_grad()
    def fit(self) -> dict[str, Any]:
        model, samples = self.model, self.train.samples
        self.find_axes(samples)
        each = math.ceil(_CANDIDATES / len(samples))
        parts = [x[torch.randperm(len(x))[:each]] @ model.axes for x in self.centred(samples)]
        owners = torch.cat([torch.full([len(part)], row) for row, part in enumerate(parts)])
        candidates = torch.cat(parts)
        del parts
        chosen = _coreset(candidates)
        model.bank.copy_(candidates[chosen].T)

        owners = owners.to(chosen.device)[chosen]
        scores = [  # Each against the others' patches.
            _score(model.distances(x, model.bank[:, owners != row]))
            for row, x in enumerate(self.centred(samples))
        ]
        labels = torch.tensor([sample.annotations[0].label for sample in samples])
        self.keep_suspects(torch.arange(len(samples)), torch.stack(scores), labels)
        return {"images": len(samples), "patches_kept": len(chosen.unique())}

    def describe(self, grid: PatchGrid) -> InspectorDescription:
        return InspectorDescription(grid, self.train.good, self.train.good)


def _coreset(points: Tensor) -> Tensor:
    """Half at random, for the common. The rest are drawn in rounds, from those least covered."""
    if len(points) <= _BANK:
        return torch.arange(_BANK, device=points.device) % len(points)
    lengths = points.square().sum(dim=1)
    chosen, nearest = (
        [torch.randperm(len(points), device=points.device)[: _BANK // 2]],
        math.inf + lengths,
    )
    for _ in range(_ROUNDS):
        gaps = torch.cat([_gap(some, points[chosen[-1]].T) for some in points.split(_ROWS_AT_ONCE)])
        nearest = torch.minimum(nearest, lengths + gaps)
        chosen.append(torch.multinomial(nearest.clamp(min=1e-6) ** 3, _BANK // 2 // _ROUNDS))
    return torch.cat(chosen)
