"""Hungarian matching of queries to objects."""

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
    """Pair each object with its cheapest query. Returns query indices and object indices.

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
