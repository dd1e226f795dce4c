"""Hungarian matching of queries to objects, and the loss terms that detectors share."""

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn import functional

from coach_trainer.detection.boxes import iou_and_giou, l1_distance

# Deformable DETR's weights, which SAM 3 keeps.
CLASS_COST, L1_WEIGHT, GIOU_WEIGHT = 2.0, 5.0, 2.0
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, true_boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Pair each object with its cheapest query. Return query indices and object indices.

    `logits` is (queries, objects or 1): each query's logit for each object's prompt.
    """
    logits, boxes = logits.float(), boxes.float()[:, None]
    probability = logits.sigmoid()
    as_object = FOCAL_ALPHA * (1 - probability) ** FOCAL_GAMMA * functional.softplus(-logits)
    as_nothing = (1 - FOCAL_ALPHA) * probability**FOCAL_GAMMA * functional.softplus(logits)
    cost = (
        CLASS_COST * (as_object - as_nothing)
        + L1_WEIGHT * l1_distance(boxes, true_boxes)
        - GIOU_WEIGHT * iou_and_giou(boxes, true_boxes)[1]
    )
    # scipy would raise on a NaN. It reaches the loss instead, where the loop names the batch.
    queries, objects = linear_sum_assignment(cost.nan_to_num(0, 0, 0).cpu().numpy())
    return torch.from_numpy(queries).to(boxes.device), torch.from_numpy(objects).to(boxes.device)


def box_losses(boxes: Tensor, true_boxes: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Return the weighted L1 and GIoU sums of matched boxes, and their IoU without a gradient."""
    iou, giou = iou_and_giou(boxes.float(), true_boxes)
    terms = {
        "l1": L1_WEIGHT * l1_distance(boxes.float(), true_boxes).sum(),
        "giou": GIOU_WEIGHT * (1 - giou).sum(),
    }
    return terms, iou.detach()


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the quality focal loss (arXiv 2006.04388), unreduced. Targets may be soft."""
    logits = logits.float()
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return cross_entropy * (targets - logits.sigmoid()).abs() ** FOCAL_GAMMA
