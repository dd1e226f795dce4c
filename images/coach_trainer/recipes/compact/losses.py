"""Assigns points to objects with soft labels, after RTMDet, and scores the network's candidates."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from coach_runtime.models.dense_graph import MASK_MARGIN
from coach_trainer.detection.boxes import iou_and_giou
from coach_trainer.recipes.compact.crops import HALF_COVERED, Crop
from coach_trainer.recipes.compact.network import MASK_STRIDE, REACH, Candidates

_WEIGHTS = {"class": 1.0, "giou": 2.0, "l1": 0.25, "mask": 3.0}
_MAX_POINTS = 13  # For one object.
_IOU_COST, _CENTRE_RADIUS = 3.0, 3.0  # The radius is in strides.
_MASKS_PER_CROP = 4
_MASK_MARGIN = 2 * MASK_MARGIN  # Since a predicted box is not the true one.
_MIN_MARGIN = 4  # Pixels.
_FORBIDDEN, _TINY = 1e8, 1e-7


class Matches(NamedTuple):
    points: Tensor
    objects: Tensor
    ious: Tensor


@torch.no_grad()
def assign(logits: Tensor, boxes: Tensor, points: Tensor, strides: Tensor, crop: Crop) -> Matches:
    """Give each object its cheapest points, and more of them the better it is already found."""
    if not len(crop.labels):
        return Matches(crop.labels, crop.labels, crop.boxes[:, 0])
    truth = crop.boxes[:, None]
    margins = torch.cat([points - truth[..., :2], truth[..., 2:] - points], -1).amin(-1)
    objects, near = (margins >= -REACH * strides.T).nonzero().unbind(1)
    truth = crop.boxes[objects]
    iou = iou_and_giou(boxes[near], truth)[0]
    logit = logits[near, crop.labels[objects]]
    off_centre = (points[near] - (truth[:, :2] + truth[:, 2:]) / 2).norm(dim=-1) / strides[near, 0]

    costs, ious = torch.full_like(margins, _FORBIDDEN), torch.zeros_like(margins)
    ious[objects, near] = iou
    costs[objects, near] = (
        _quality_focal(logit, iou)
        - _IOU_COST * (iou + _TINY).log()
        + 10 ** (off_centre - _CENTRE_RADIUS).clamp(max=6)
    )
    most = min(_MAX_POINTS, len(points))
    counts = ious.topk(most).values.sum(dim=1, keepdim=True).floor().clamp(min=1)
    cheapest, columns = costs.topk(most, largest=False)
    cheapest[torch.arange(most, device=costs.device) >= counts] = _FORBIDDEN
    cost, owners = costs.fill_(_FORBIDDEN).scatter_(1, columns, cheapest).min(dim=0)
    taken = (cost < _FORBIDDEN).nonzero()[:, 0]
    return Matches(taken, owners[taken], ious[owners[taken], taken])


def losses(found: Candidates, crops: Sequence[Crop], mask_logit: float) -> dict[str, Tensor]:
    """Return the weighted terms. Masks learn to end at `mask_logit`."""
    boxes = found.boxes()
    targets = torch.zeros_like(found.logits)
    matches = [
        assign(found.logits[n], boxes[n], found.points, found.strides, crop)
        for n, crop in enumerate(crops)
    ]
    pairs = list(zip(crops, matches, strict=True))
    images = torch.cat([torch.full_like(one.points, n) for n, one in enumerate(matches)])
    points, ious = torch.cat([m.points for m in matches]), torch.cat([m.ious for m in matches])
    truth = torch.cat([crop.boxes[one.objects] for crop, one in pairs])
    targets[images, points, torch.cat([crop.labels[one.objects] for crop, one in pairs])] = ious

    centres = found.points[points]
    distances = torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], -1)
    wanted = (distances / found.strides[points] + REACH).clamp(min=0.1).log()
    # The floor lets an object be learnt that no box overlaps yet.
    weights = ious.clamp(min=0.1)
    weights = weights / weights.sum().clamp(min=1)
    terms = {
        "class": _quality_focal(found.logits, targets).sum() / ious.sum().clamp(min=len(crops) / 2),
        "giou": (weights * (1 - iou_and_giou(boxes[images, points], truth)[1])).sum(),
        "l1": (weights * (found.log_distances[images, points] - wanted).abs().mean(-1)).sum(),
    }
    if found.coefficients is not None and found.prototypes is not None:
        each = map(
            partial(_mask_losses, mask_logit), found.coefficients, found.prototypes, crops, matches
        )
        errors = torch.cat(list(each))
        terms["mask"] = errors.sum() / max(len(errors), 1)
    return {name: _WEIGHTS[name] * term for name, term in terms.items()}


def _quality_focal(logits: Tensor, targets: Tensor) -> Tensor:
    entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * (logits.sigmoid() - targets).square()


def _mask_losses(
    mask_logit: float, coefficients: Tensor, prototypes: Tensor, crop: Crop, matches: Matches
) -> Tensor:
    """Add cross-entropy and Dice in and around each box, as nothing further out is ever used.

    The logits are enlarged first, as in inference, so they learn edges that are finer than a cell.
    """
    outlined = (crop.mask_rows[matches.objects] >= 0).nonzero()[:, 0]
    chosen = outlined[torch.randperm(len(outlined))[:_MASKS_PER_CROP]]
    coarse: Tensor = torch.tensordot(coefficients[matches.points[chosen]], prototypes, 1).float()
    if not len(chosen):
        return coarse.sum((1, 2))
    objects = matches.objects[chosen]
    low, high = crop.boxes[objects].split(2, dim=1)
    margin = (_MASK_MARGIN * (high - low)).clamp(min=_MIN_MARGIN)
    low, high = low - margin, high + margin
    hull = torch.cat([low.amin(0) / MASK_STRIDE - 1, high.amax(0) / MASK_STRIDE + 2])
    left, top, right, bottom = hull.clamp(min=0).int().tolist()
    cells = coarse[None, :, top:bottom, left:right] - mask_logit
    logits = functional.interpolate(cells, scale_factor=MASK_STRIDE, mode="bilinear")[0]
    rows = torch.arange(logits.shape[1], device=logits.device) + top * MASK_STRIDE
    columns = torch.arange(logits.shape[2], device=logits.device) + left * MASK_STRIDE
    window = crop.masks[crop.mask_rows[objects], top * MASK_STRIDE :, left * MASK_STRIDE :]
    truth = (window[:, : len(rows), : len(columns)] > HALF_COVERED).float()
    across = (columns + 0.5 > low[:, :1]) & (columns + 0.5 < high[:, :1])
    down = (rows + 0.5 > low[:, 1:]) & (rows + 0.5 < high[:, 1:])
    inside = (down[:, :, None] & across[:, None]).float()
    entropy = functional.binary_cross_entropy_with_logits(logits, truth, inside, reduction="none")
    guess = logits.sigmoid() * inside
    area = (1, 2)
    dice = 2 * (guess * truth).sum(area) / ((guess.square() + truth).sum(area) + 1e-3)
    errors: Tensor = entropy.sum(area) / inside.sum(area) + 1 - dice
    return errors
