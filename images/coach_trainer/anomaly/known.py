"""Finds the defects that a model was shown, each by a linear discriminant of its own.

Each tells its defect from the oddest patches of good parts, as only those can be mistaken for it.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from coach_runtime.models.patch_graph import MAX_EXAMPLES
from coach_trainer.anomaly.bank import FAR
from coach_trainer.anomaly.scores import FEW, long_tailed_spread, worst

ODD = 0.08  # The share of an image's patches that are its oddest.
MAX_PATCHES = 16_000  # Of good parts, to fit to.
_ENOUGH_PATCHES = 10_000  # With fewer, their covariance is trusted less.
_MOST = 30  # Standard deviations.


class KnownDefects(nn.Module):
    filters: Tensor  # (width, examples)
    offsets: Tensor  # What each filter gives the mean odd patch.
    usual: Tensor  # Of a good image's response to each filter, and last to their mean.
    spread: Tensor

    def __init__(self, width: int, patches: int) -> None:
        super().__init__()
        self.odd_patches = max(round(ODD * patches), FEW)
        self.register_buffer("filters", torch.zeros(width, MAX_EXAMPLES))
        self.register_buffer("offsets", torch.zeros(MAX_EXAMPLES))
        self.register_buffer("usual", torch.zeros(MAX_EXAMPLES + 1))
        self.register_buffer("spread", torch.ones(MAX_EXAMPLES + 1))

    def forward(self, patches: Tensor, oddness: Tensor, examples: Tensor) -> tuple[Tensor, Tensor]:
        """Return the image's score and each patch's. Both are next to 0 with no `examples` on."""
        is_ordinary = oddness < oddness.topk(self.odd_patches).values[-1]
        deviations = (self._responses(patches, examples) - self.usual) / self.spread
        deviations = deviations - FAR * is_ordinary[:, None]
        both = torch.cat([worst(deviations.T, FEW)[None], deviations])
        nearest = (both[:, :-1] - FAR * (1 - examples)).amax(dim=1)
        # One example's filter knows its kind best, and their mean is steadier.
        scores = ((nearest + both[:, -1]) / 2).clamp(-_MOST, _MOST).exp()
        return scores[0], scores[1:]

    def fit(self, defects: Tensor, odd: Tensor, transform: Tensor) -> None:
        """Take (examples, width), and good parts' (images, odd patches, width).

        The covariance is shrunk towards the identity in the space that `transform` leads to.
        """
        count = len(defects)
        patches = odd.flatten(0, 1)
        mean = patches.mean(dim=0)
        covariance = (patches @ transform).T.cov()
        shrinkage = max(_ENOUGH_PATCHES / len(patches), 1) * covariance.diagonal().mean()
        covariance.diagonal().add_(shrinkage.clamp(min=1e-12))
        filters = torch.linalg.solve(covariance, ((defects - mean) @ transform).T)
        self.filters[:, :count] = transform @ functional.normalize(filters, dim=0)
        self.offsets.copy_(mean @ self.filters)

        examples = (torch.arange(MAX_EXAMPLES, device=odd.device) < count).float()
        responses = worst(self._responses(odd, examples).mT, FEW)
        self.usual.copy_(responses.quantile(0.5, dim=0))
        self.spread.copy_(long_tailed_spread(responses).clamp(min=1e-4))

    def _responses(self, patches: Tensor, examples: Tensor) -> Tensor:
        each = patches @ self.filters - self.offsets
        mean = (each * examples).sum(dim=-1, keepdim=True) / examples.sum().clamp(min=1)
        return torch.cat([each, mean], dim=-1)
