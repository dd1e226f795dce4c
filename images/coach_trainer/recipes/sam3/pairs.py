"""Chooses what each training image is asked. Every prompt costs SAM 3 a pass of its DETR."""

from collections.abc import Sequence

import torch

from coach_trainer.detection.prompts import Prompts
from coach_trainer.detection.views import Target
from coach_trainer.recipes.sam3.losses import ImagePromptPair


def choose_pairs(
    targets: Sequence[Target], prompts: Prompts, negatives: int
) -> list[ImagePromptPair]:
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
            masks = [
                mask for mask, label in zip(target.masks, labels, strict=True) if label == prompt
            ]
            pairs.append(
                ImagePromptPair(image, prompt, target.boxes[target.labels == prompt], masks)
            )
    return pairs
