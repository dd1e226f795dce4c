"""The prompts that training asks: the classes, and unrelated things that must find nothing.

A model that is only ever asked for what is there learns to answer every prompt with it.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Things that an inspection camera is unlikely to see, since nobody has labelled their absence.
_UNRELATED = """
    accordion airship anchor armchair avocado bagpipes balloon bathtub beehive camel candle canoe
    castle cathedral chandelier crocodile dolphin drum elephant fireplace flamingo giraffe gorilla
    hammock harp helicopter igloo kangaroo kite lighthouse lobster octopus ostrich owl panda
    parachute peacock penguin piano pineapple pretzel pumpkin pyramid rainbow rocket sailboat
    saxophone scarecrow snowman submarine sunflower surfboard teapot telescope tiger trombone
    turtle violin volcano waterfall whale windmill wolf zebra
"""


def unrelated_prompts(class_prompts: Sequence[str]) -> list[str]:
    used = {
        word.removesuffix("s") for word in re.findall(r"[a-z]+", " ".join(class_prompts).lower())
    }
    return [word for word in _UNRELATED.split() if word.removesuffix("s") not in used]


@dataclass(frozen=True)
class Prompts:
    """Encoded prompts: the classes in order, then the unrelated ones."""

    features: Tensor
    attention_mask: Tensor
    class_count: int

    def draw_unrelated(self, count: int) -> list[int]:
        drawn = torch.randperm(len(self.features) - self.class_count)[:count]
        return [self.class_count + index for index in drawn.tolist()]
