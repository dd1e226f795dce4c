"""Finds faulty parts among the images that are filed as good."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from coach_pipeline.contract.cross_validation import MIN_SCORES, fit_log_normal
from coach_trainer.anomaly.bank import FAR, Patches, closeness, distances
from coach_trainer.anomaly.scores import worst

_BANK = 4096
_WORST_PATCHES = 4
_WITNESSES = 3  # At first, a patch is ordinary only if so many others lie near it.
_CLEANEST = 0.75  # The share of the images that the second pass compares with.
_OUTLIER = 3  # It lies so many standard deviations above the usual score.
_FAR_FROM_PEERS = 2.5
_PEERS, _MIN_PEERS = 0.15, 5  # A share of the images, and a count.


def screen(
    embed_each: Callable[[str], Iterable[Tensor]], patches: Patches, surfaces: Tensor
) -> tuple[Tensor, Tensor]:
    """Flag the images that look faulty, and the suspect ones, which may hold a faint defect.

    Parts with the same defect must not excuse each other, so the first pass asks for several near
    patches, and the second uses its cleanest images. `embed_each` takes the name of a pass.
    """

    def scores(task: str, bank: Patches, rank: int) -> Tensor:
        bank = bank.sample(_BANK)
        images = enumerate(embed_each(task))
        return surfaces.new_tensor([_score(embedded, bank, row, rank) for row, embedded in images])

    first = scores("Ranking the good images", patches, _WITNESSES)
    cleanest = patches.of(first <= first.quantile(_CLEANEST))
    second = scores("Looking for faulty ones", cleanest, 1)
    is_suspect = (second > second.quantile(_CLEANEST)) & (len(second) >= MIN_SCORES)
    return _find_outliers(second, surfaces), is_suspect


def _score(embedded: Tensor, bank: Patches, row: int, rank: int) -> float:
    """Score an image by each patch's `rank`-th nearest, among those of the other images."""
    found = closeness(embedded, bank.values.T) - FAR * (bank.owners == row)
    closest = found.amax(dim=1) if rank == 1 else found.topk(rank).values[:, -1]
    return float(worst(distances(embedded, closest), _WORST_PATCHES))


def _find_outliers(scores: Tensor, surfaces: Tensor) -> Tensor:
    """Flag scores that stand out, both among all and among the images with the most alike surface.

    The second test spares a variant of the product whose ordinary parts all score higher.
    """
    if len(scores) < MIN_SCORES:
        return torch.zeros_like(scores, dtype=torch.bool)
    logs = scores.log()
    usual, spread = fit_log_normal(scores.tolist(), lowest=0.5)
    is_far = logs > usual + _OUTLIER * spread
    count = max(round(_PEERS * len(scores)), _MIN_PEERS)
    for row in is_far.nonzero()[:, 0].tolist():
        nearest = (surfaces - surfaces[row]).norm(dim=1).topk(count + 1, largest=False).indices
        among_peers = logs[nearest[1:]].quantile(0.25)
        is_far[row] = logs[row] > among_peers + _FAR_FROM_PEERS * spread
    return is_far
