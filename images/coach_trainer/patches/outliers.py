"""Which images that are filed as good score like faulty ones."""

import torch
from torch import Tensor

from coach_pipeline.contract.cross_validation import MIN_SCORES, fit_log_normal

_FAR = 3  # Standard deviations above the usual score.
_FAR_FROM_PEERS = 2.5
_PEERS, _MIN_PEERS = 0.15, 5  # A share of the images, and a count.


def find_outliers(scores: Tensor, surfaces: Tensor) -> Tensor:
    """Flag scores that stand out, both among all and among the images with the most alike surface.

    The second test spares a variant of the product whose ordinary parts all score higher.
    """
    if len(scores) < MIN_SCORES:
        return torch.zeros_like(scores, dtype=torch.bool)
    logs = scores.log()
    usual, spread = fit_log_normal(scores.tolist(), lowest=0.5)
    is_far = logs > usual + _FAR * spread
    count = max(round(_PEERS * len(scores)), _MIN_PEERS)
    for row in is_far.nonzero()[:, 0].tolist():
        nearest = (surfaces - surfaces[row]).norm(dim=1).topk(count + 1, largest=False).indices
        among_peers = logs[nearest[1:]].quantile(0.25)
        is_far[row] = logs[row] > among_peers + _FAR_FROM_PEERS * spread
    return is_far
