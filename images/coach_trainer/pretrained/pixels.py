"""Pixels as pretrained networks take them."""

from collections.abc import Sequence

import torch
from torch import Tensor

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # Means and standard deviations.


def normalise(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """From uint8 (batch, height, width, 3) to a network's float (batch, 3, height, width)."""
    shift, scale = (255 * torch.tensor(values, device=images.device) for values in (mean, std))
    # Cast first: TensorRT takes uint8 only as a graph's input.
    return (images.float().permute(0, 3, 1, 2) - shift[:, None, None]) / scale[:, None, None]
