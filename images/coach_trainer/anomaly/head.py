"""Scores a part by five checks, each against what good parts score. Any one can reject it.

| Check    | Finds                      | By                                                       |
|----------|----------------------------|----------------------------------------------------------|
| small    | Small or faint defects     | A few patches' distances to a partly whitened bank       |
| large    | Large ones                 | Many patches' distances to a bank of the earlier layer   |
| layout   | Missing or misplaced parts | The distance, place by place, to the most alike image    |
| contrast | Specks under a patch wide  | Local contrast, over what alike good patches have        |
| known    | Defects that it was shown  | How much the oddest patches are like an example's defect |
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from coach_runtime.images.contrast import CHANNELS
from coach_trainer.anomaly.bank import FAR, MemoryBank, distances
from coach_trainer.anomaly.known import KnownDefects
from coach_trainer.anomaly.scores import FEW, worst

DEPTHS = (1 / 2, 3 / 4)  # Of the layers that it reads: 6 and 9 of twelve.
_WHITENING = 0.25
_BANK_PER_PATCH, _MIN_BANK, _MAX_BANK = 6, 2048, 8192
_LARGE = 0.02  # The share of the patches that a large defect covers.
_LAYOUTS, _LAYOUT_AXES = 256, 32
_LAYOUT_STEPS, _WINDOW, _STRIDE = 24, 4, 2  # Windows overlap, so a small shift changes little.
_LAYOUT_SIDE = (_LAYOUT_STEPS - _WINDOW) // _STRIDE + 1
_VISIBLE = 16  # Grey levels. A ratio of contrasts well under it means nothing.
# In standard deviations. The checks that seldom find a defect alone get less of the false rejects.
_HANDICAPS = (0, 0.5, 1, 1.5, 1)
_USUAL_LOGIT, _LOGIT_PER_DEVIATION = math.log(0.2), 0.1


class Features(NamedTuple):
    """One image's."""

    early: Tensor  # (rows, columns, width)
    late: Tensor  # The same, joined with the later layer's.
    contrast: Tensor  # (patches, CHANNELS), in grey levels.

    @classmethod
    def of(cls, layers: Sequence[Tensor], contrast: Tensor) -> Self:
        """Take the backbone's outputs, of which those at DEPTHS come first."""
        return cls(layers[0], torch.cat([layers[0], layers[1]], dim=2), contrast)


class AnomalyHead(nn.Module):
    layout_axes: Tensor
    layouts: Tensor  # (images, cells, axes)
    layout_owners: Tensor
    most_contrast: Tensor  # Of the good patches around each of the late bank's, as a logarithm.
    sharpness: Tensor  # Of the softmax that averages it over the bank's nearest patches.
    usual: Tensor  # Of the logarithm of each check's score, on good parts.
    spread: Tensor

    def __init__(self, width: int, patches: int) -> None:
        super().__init__()
        size = min(max(_BANK_PER_PATCH * patches, _MIN_BANK), _MAX_BANK)
        self.early = MemoryBank(width, size // 2, whitening=0)
        self.late = MemoryBank(2 * width, size, _WHITENING)
        self.known = KnownDefects(2 * width, patches)
        self._many_patches = max(round(_LARGE * patches), FEW)
        layout_shape = _LAYOUTS, _LAYOUT_SIDE**2, min(_LAYOUT_AXES, width)
        self.register_buffer("layout_axes", torch.zeros(2 * width, layout_shape[2]))
        self.register_buffer("layouts", torch.zeros(layout_shape))
        self.register_buffer("layout_owners", torch.zeros(_LAYOUTS, dtype=torch.long))
        self.register_buffer("most_contrast", torch.zeros(size, CHANNELS))
        self.register_buffer("sharpness", torch.tensor(1.0))
        self.register_buffer("usual", torch.zeros(len(_HANDICAPS)))
        self.register_buffer("spread", torch.ones(len(_HANDICAPS)))

    def forward(self, features: Features, examples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the score (1) and the heat map (1, rows, columns), both from 0 to 1."""
        scores, maps = self.check(features, examples)
        logit = self.combine(scores[None])
        heat = self.combine(maps)
        # The checks peak in different places, and a rejected part must have a region to show.
        heat = heat + (logit - worst(heat, FEW)).clamp(min=0)
        return logit.sigmoid(), heat.sigmoid().reshape(1, *features.late.shape[:2])

    def check(
        self, features: Features, examples: Tensor, without: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each check's score, and (patches, checks). `without` flags images to forget."""
        large = self.early.distances(features.early.flatten(0, 1), without)

        late = self.late.embed(features.late.flatten(0, 1))
        closeness = self.late.closeness(late, without)
        small = distances(late, closeness.amax(dim=1))
        allowed = (closeness * self.sharpness).softmax(dim=1) @ self.most_contrast
        contrast = (log_contrast(features.contrast) - allowed).amax(dim=1).exp()
        known, by_patch = self.known(features.late.flatten(0, 1), small, examples)

        cells = self._layout_distances(features.late, without)
        square = cells.reshape(1, 1, _LAYOUT_SIDE, _LAYOUT_SIDE)
        layout = functional.interpolate(square, features.late.shape[:2], mode="bilinear").flatten()
        scores = [
            worst(small, FEW),
            worst(large, self._many_patches),
            worst(cells, FEW),
            contrast.amax(dim=0),
            known,
        ]
        return torch.stack(scores), torch.stack([small, large, layout, contrast, by_patch], dim=1)

    def combine(self, values: Tensor) -> Tensor:
        """Map (rows, checks) to each row's logit: a soft maximum of the standardised checks."""
        deviations = (values.log() - self.usual) / self.spread
        highest = (deviations - torch.tensor(_HANDICAPS, device=values.device)).logsumexp(dim=1)
        return _USUAL_LOGIT + _LOGIT_PER_DEVIATION * highest

    def layout_of(self, late: Tensor) -> Tensor:
        """Pool (rows, columns, width) to (cells, axes)."""
        channels = (late @ self.layout_axes).permute(2, 0, 1)[None]
        even = functional.interpolate(channels, (_LAYOUT_STEPS,) * 2, mode="bilinear")
        return functional.avg_pool2d(even, _WINDOW, _STRIDE)[0].flatten(1).T

    def _layout_distances(self, late: Tensor, without: Tensor | None) -> Tensor:
        """Return each cell's distance from the same cell of the most alike good image."""
        gaps = (self.layouts - self.layout_of(late)).square().sum(dim=2).clamp(min=1e-6).sqrt()
        if without is not None:
            gaps = gaps + FAR * without[self.layout_owners, None]
        return gaps.index_select(0, worst(gaps, FEW).argmin(dim=0, keepdim=True))[0]


def log_contrast(contrast: Tensor) -> Tensor:
    return (contrast.float() + _VISIBLE).log()
