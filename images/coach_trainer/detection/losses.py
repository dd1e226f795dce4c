"""Loss terms that detectors share. Each is a sum; the recipe divides by its object count."""

from torch import Tensor
from torch.nn import functional

from coach_trainer.detection.boxes import iou_and_giou, l1_distance
from coach_trainer.detection.matching import FOCAL_GAMMA, GIOU_WEIGHT, L1_WEIGHT


def box_losses(boxes: Tensor, true_boxes: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The weighted L1 and GIoU terms of matched boxes, and their IoU without a gradient."""
    iou, giou = iou_and_giou(boxes.float(), true_boxes)
    terms = {
        "l1": L1_WEIGHT * l1_distance(boxes.float(), true_boxes).sum(),
        "giou": GIOU_WEIGHT * (1 - giou).sum(),
    }
    return terms, iou.detach()


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Unreduced, and valid for soft targets (quality focal loss, arXiv 2006.04388)."""
    logits = logits.float()
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return cross_entropy * (targets - logits.sigmoid()).abs() ** FOCAL_GAMMA
