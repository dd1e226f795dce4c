"""Varies a view's orientation and light, and moves its labels with it."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from coach_trainer.recipes.compact.crops import HALF_COVERED, Crop, bounds_of

_MAX_DEGREES = 25
_CONTRAST, _BRIGHTNESS, _TINT = 0.3, 0.3, 0.05  # The most, as logarithms.
_BILINEAR = Image.Resampling.BILINEAR


def flipped(crop: Crop, axis: int) -> Crop:
    """Mirror it along x (0) or y (1)."""
    boxes = crop.boxes.clone()
    boxes[:, [axis, axis + 2]] = crop.pixels.shape[1 - axis] - boxes[:, [axis + 2, axis]]
    way = (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM)[axis]
    pixels = _tensor(_image(crop.pixels).transpose(way))
    return replace(crop, pixels=pixels, boxes=boxes, masks=crop.masks.flip(2 - axis))


def transposed(crop: Crop) -> Crop:
    pixels = _tensor(_image(crop.pixels).transpose(Image.Transpose.TRANSPOSE))
    return replace(crop, pixels=pixels, boxes=crop.boxes[:, [1, 0, 3, 2]], masks=crop.masks.mT)


def rotated(crop: Crop, rng: np.random.Generator) -> Crop:
    """Turn it a little, unless an object has no mask to take its new box from."""
    if (crop.mask_rows < 0).any():
        return crop
    degrees = rng.uniform(-_MAX_DEGREES, _MAX_DEGREES)
    fill = tuple(crop.pixels[::8, ::8].float().mean((0, 1)).int().tolist())
    pixels = _tensor(_image(crop.pixels).rotate(degrees, _BILINEAR, fillcolor=fill))
    masks = crop.masks[crop.mask_rows]
    boxes = torch.zeros_like(crop.boxes)
    for row, mask in enumerate(masks):
        mask.copy_(_tensor(_image(mask).rotate(degrees, _BILINEAR)))
        # A line that is thinner than a pixel covers half of none.
        covered = mask > min(HALF_COVERED, int(mask.max()) // 2)
        boxes[row] = torch.tensor(bounds_of(covered.numpy()))
    (rows,) = (boxes[:, 2] > 0).nonzero().T
    return Crop(pixels, boxes[rows], crop.labels[rows], rows, masks)


def relit(crop: Crop, rng: np.random.Generator) -> Crop:
    """Change its contrast, brightness and tint."""
    mean = crop.pixels[::4, ::4].numpy().mean()
    levels = (np.arange(256) - mean) * np.exp(rng.uniform(-_CONTRAST, _CONTRAST)) + mean
    gains = np.exp(rng.uniform(-_BRIGHTNESS, _BRIGHTNESS) + rng.uniform(-_TINT, _TINT, (3, 1)))
    table = (levels * gains).round().clip(0, 255).astype(int)
    pixels = _tensor(_image(crop.pixels).point(table.ravel().tolist()))
    return replace(crop, pixels=pixels)


def _image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.numpy())


def _tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image))
