"""Finds near-duplicate images by their patch features."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_CELLS = 12  # Along each side of an image's outline.
_NEAR_DUPLICATE = 0.5  # Two parts in one fixture mostly correlate by less.
_ROWS_AT_ONCE = 512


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
