"""SAM 3's losses, weighted as in Meta's fine-tuning recipe. A row is an (image, prompt) pair."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from coach_trainer.detection.losses import FOCAL_ALPHA, box_losses, focal_loss, match
from coach_trainer.detection.model import Prompts
from coach_trainer.detection.views import Target

CLASS_WEIGHT, MATCHED_WEIGHT = 20.0, 10.0
# Meta's is 20 x a focal loss with gamma 0 and alpha 0.5, whose gradient can be NaN. This equals it.
PRESENCE_WEIGHT = 10.0
MASK_FOCAL_WEIGHT, DICE_WEIGHT = 200.0, 10.0

Matches = list[tuple[Tensor, Tensor]]  # For each pair, its queries and the objects that they match.


@dataclass(frozen=True)
class ImagePromptPair:
    image: int
    prompt: int
    boxes: Tensor
    masks: list[Tensor | None]


def choose_pairs(
    targets: Sequence[Target], prompts: Prompts, negatives: int
) -> list[ImagePromptPair]:
    """Choose what each training image is asked. Every prompt costs a pass of the DETR."""
    pairs = []
    for image, target in enumerate(targets):
        labels = target.labels.tolist()
        present = sorted(set(labels))
        absent = [c for c in torch.randperm(prompts.class_count).tolist() if c not in present]
        # Absent classes are the hard negatives, but one place is kept for an unrelated prompt.
        for_classes = negatives - 1 if negatives > 1 else int(torch.randint(negatives + 1, ()))
        hard = absent[:for_classes]
        asked = [*present, *hard, *prompts.draw_unrelated(negatives - len(hard))] or absent[:1]
        for prompt in asked:
            masks = [target.masks[n] for n, label in enumerate(labels) if label == prompt]
            boxes = target.boxes[target.labels == prompt]
            pairs.append(ImagePromptPair(image, prompt, boxes, masks))
    return pairs


def layer_losses(
    logits: Tensor, boxes: Tensor, presence: Tensor, pairs: Sequence[ImagePromptPair]
) -> tuple[dict[str, Tensor], Matches]:
    """Score a layer's logits (pairs, queries), boxes (pairs, queries, 4) and presence (pairs,)."""
    logits = logits.float()
    matches = [match(logits[row, :, None], boxes[row], p.boxes) for row, p in enumerate(pairs)]
    rows = torch.cat([torch.full_like(queries, row) for row, (queries, _) in enumerate(matches)])
    matched = (rows, torch.cat([queries for queries, _ in matches]))
    true_boxes = torch.cat(
        [p.boxes[objects] for p, (_, objects) in zip(pairs, matches, strict=True)]
    )
    terms, iou = box_losses(boxes[matched], true_boxes)
    terms = {name: term / max(len(iou), 1) for name, term in terms.items()}

    # A match is taught a blend of its own confidence and its IoU; the rest are taught 0.
    probability = logits.sigmoid()
    quality = (probability[matched].detach() ** 0.25 * iou**0.75).clamp(min=0.01)
    wanted = torch.zeros_like(logits).index_put(matched, quality)
    weight = torch.where(wanted > 0, MATCHED_WEIGHT, probability**2)
    # That a thing is absent is for the presence logit alone to learn.
    present = logits.new_tensor([len(pair.boxes) > 0 for pair in pairs])
    per_query = weight * cross_entropy(logits, wanted, reduction="none") * present[:, None]
    terms["class"] = CLASS_WEIGHT * per_query.mean()
    terms["presence"] = PRESENCE_WEIGHT * cross_entropy(presence.float(), present)
    return terms, matches


def mask_losses(logits: Tensor, masks: Tensor) -> dict[str, Tensor]:
    """Score predicted masks against true ones. Both are (objects, cells)."""
    balance = FOCAL_ALPHA * masks + (1 - FOCAL_ALPHA) * (1 - masks)
    probability = logits.float().sigmoid()
    dice = (2 * (probability * masks).sum(1) + 1) / ((probability + masks).sum(1) + 1)
    return {
        "mask": MASK_FOCAL_WEIGHT * (balance * focal_loss(logits, masks)).mean(),
        "dice": DICE_WEIGHT * (1 - dice).mean(),
    }
