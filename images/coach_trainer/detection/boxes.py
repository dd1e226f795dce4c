"""Box arithmetic. Boxes are corners (xyxy) scaled to 0..1, unless a name says otherwise."""

import torch
from torch import Tensor

_TINY = 1e-9


def xyxy_to_cxcywh(boxes: Tensor) -> Tensor:
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat([(low + high) / 2, high - low], dim=-1)


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    centre, size = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def area(boxes: Tensor) -> Tensor:
    size = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)
    return size[..., 0] * size[..., 1]


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Compare boxes element by element, with broadcasting."""
    larger, smaller = torch.maximum(first, second), torch.minimum(first, second)
    overlap = area(torch.cat([larger[..., :2], smaller[..., 2:]], dim=-1))
    hull = area(torch.cat([smaller[..., :2], larger[..., 2:]], dim=-1))
    union = area(first) + area(second) - overlap
    iou = overlap / union.clamp(min=_TINY)
    return iou, iou - (hull - union) / hull.clamp(min=_TINY)


def pairwise_iou(boxes: Tensor) -> Tensor:
    """Map (..., n, 4) to (..., n, n), edge by edge, so that no axis of four is broadcast."""
    left, top, right, bottom = (edge[..., None] for edge in boxes.unbind(dim=-1))
    width = (torch.minimum(right, right.mT) - torch.maximum(left, left.mT)).relu()
    height = (torch.minimum(bottom, bottom.mT) - torch.maximum(top, top.mT)).relu()
    areas = (right - left) * (bottom - top)
    overlap = width * height
    return overlap / (areas + areas.mT - overlap + _TINY)


def l1_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the distance between centres and sizes, as DETR measures it."""
    return (xyxy_to_cxcywh(first) - xyxy_to_cxcywh(second)).abs().sum(dim=-1)
