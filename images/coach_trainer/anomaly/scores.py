"""From patches' scores to an image's, and from images' scores to a common scale."""

from statistics import NormalDist

import torch
from torch import Tensor

FEW = 3  # The worst so many patches or cells give a check's score.
_TAIL = 0.95


def worst(values: Tensor, count: int) -> Tensor:
    """Return the mean of the highest so many, along the last axis."""
    return values.topk(count).values.mean(dim=-1)


def long_tailed_spread(values: Tensor) -> Tensor:
    """Return each column's standard deviation, going by its middle or else its long upper tail."""
    normal = NormalDist()
    levels = values.new_tensor([normal.cdf(-1), 0.5, normal.cdf(1), _TAIL])
    low, middle, high, tail = values.quantile(levels, dim=0)
    by_tail = (tail - middle) / normal.inv_cdf(_TAIL)
    return torch.maximum(by_tail, (high - low) / 2)
