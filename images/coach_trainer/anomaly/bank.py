"""A memory bank of good patches, as in PatchCore.

Distances to it are taken along the principal axes alone, which keeps it small. What lies off those
axes is added, since good parts have little of it.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

ROWS_AT_ONCE = 128  # Of a bank, against all the candidates.
FAR = 1e3  # A squared distance that no patch has, since features have unit variance in all.
_AXES = 128
_LEAST_VARIANCE = 1e-3  # Of the mean one, so that whitening does not blow up rounding.
_ROUNDS = 6
_CANDIDATES_AT_ONCE = 4096
# A patch's rarity is how far it lies from being in this share of the other images, within limits.
_RARE_IN, _MIN_RARE_IN, _MAX_RARE_IN = 0.025, 2, 4
_RAREST = 0.05  # A share of the bank.


@dataclass(frozen=True)
class Patches:
    """Some patches of some images."""

    values: Tensor  # (patches, width)
    owners: Tensor  # The image that each came from.

    def __getitem__(self, rows: Tensor) -> "Patches":
        return Patches(self.values[rows], self.owners[rows])

    def of(self, is_wanted: Tensor) -> "Patches":
        """Return those of the images that are wanted."""
        return self[is_wanted[self.owners]]

    def sample(self, count: int) -> "Patches":
        return self[torch.randperm(len(self.owners), device=self.owners.device)[:count]]


class MemoryBank(nn.Module):
    mean: Tensor
    axes: Tensor  # (width, width), by falling variance.
    scales: Tensor  # Of each axis.
    points: Tensor  # (first axes, patches)
    owners: Tensor

    def __init__(self, width: int, size: int, whitening: float, axes: int | None = None) -> None:
        """With a `whitening` of 0 the axes keep their variances, and with 1 all get the same."""
        super().__init__()
        self._whitening = whitening
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("axes", torch.zeros(width, width))
        self.register_buffer("scales", torch.ones(width))
        self.register_buffer("points", torch.zeros(axes or min(_AXES, width // 2), size))
        self.register_buffer("owners", torch.zeros(size, dtype=torch.long))

    def embed(self, features: Tensor) -> Tensor:
        return (features - self.mean) @ (self.axes * self.scales)

    def closeness(self, embedded: Tensor, without: Tensor | None = None) -> Tensor:
        """Compare each patch with the bank's, but for those of the images flagged in `without`."""
        found = closeness(embedded, self.points)
        return found if without is None else found - FAR * without[self.owners]

    def distances(self, features: Tensor, without: Tensor | None = None) -> Tensor:
        """Return each patch's distance to the nearest in the bank, of the images not flagged."""
        embedded = self.embed(features)
        return distances(embedded, self.closeness(embedded, without).amax(dim=1))

    def find_axes(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(dim=0))
        variances, axes = torch.linalg.eigh(features.T.cov().cpu().double())
        variances = variances.flip(0).clamp(min=1e-12)
        # With few patches, the last axes have less variance than new images will show on them.
        least = max(_LEAST_VARIANCE, (len(variances) / len(features)) ** 2)
        scales = (variances + least * variances.mean()) ** (-self._whitening / 2)
        self.axes.copy_(axes.flip(1))
        self.scales.copy_(scales / (variances * scales.square()).sum().sqrt())

    def project(self, patches: Patches) -> Patches:
        """Return patches of features as points along the first axes."""
        count = len(self.points)
        transform = self.axes[:, :count] * self.scales[:count]
        return Patches((patches.values - self.mean) @ transform, patches.owners)

    def choose(
        self, patches: Patches, is_learnt: Tensor, is_clean: Tensor, is_suspect: Tensor
    ) -> Patches:
        """Return a coreset of the learnt images' patches, less the suspect images' rarest."""
        size = len(self.owners)
        projected = self.project(patches)
        rows = is_learnt[patches.owners].nonzero()[:, 0]
        rows = rows[_coreset(projected.values[rows], size)]
        if is_suspect.any():
            rows = rows[~is_noise(projected[rows], projected.of(is_clean), is_suspect)]
        return patches[rows[torch.arange(size, device=rows.device) % len(rows)]]

    def keep(self, chosen: Patches) -> None:
        """Store those patches along the axes as they now are."""
        self.points.copy_(self.project(chosen).values.T)
        self.owners.copy_(chosen.owners)


def closeness(embedded: Tensor, columns: Tensor) -> Tensor:
    """Return half of each row's squared length, less half its squared distance to each column."""
    return torch.addmm(columns.square().sum(dim=0) / -2, embedded[:, : len(columns)], columns)


def distances(embedded: Tensor, closest: Tensor) -> Tensor:
    """Return each row's distance to the column with which it has that closeness."""
    return (embedded.square().sum(dim=1) - 2 * closest).clamp(min=1e-6).sqrt()


def is_noise(bank: Patches, witnesses: Patches, is_suspect: Tensor) -> Tensor:
    """Flag the suspect images' rarest patches in the bank, much as SoftPatch does.

    The coreset favours rare patches, so it would keep a faint defect, and pass every part like it.
    """
    images = len(is_suspect)
    rank = min(max(round(_RARE_IN * images), _MIN_RARE_IN), _MAX_RARE_IN)
    others = witnesses.values.T.contiguous()
    rarities = []
    blocks = bank.values.split(ROWS_AT_ONCE), bank.owners.split(ROWS_AT_ONCE)
    for points, owners in zip(*blocks, strict=True):
        found = closeness(points, others)
        to_images = found.new_full((len(points), images), -FAR)
        to_images.scatter_reduce_(1, witnesses.owners.expand_as(found), found, "amax")
        to_images.scatter_(1, owners[:, None], -FAR)
        rarities.append(distances(points, to_images.topk(rank).values[:, -1]))
    rarity = torch.cat(rarities)
    return is_suspect[bank.owners] & (rarity > rarity.quantile(1 - _RAREST))


def _coreset(points: Tensor, size: int) -> Tensor:
    """Choose half of the rows at random, and the rest in rounds, from those least covered."""
    if len(points) <= size:
        return torch.arange(len(points), device=points.device)
    chosen = [torch.randperm(len(points), device=points.device)[: size // 2]]
    closest = points.new_full([len(points)], -math.inf)
    for _ in range(_ROUNDS):
        newest = points[chosen[-1]].T
        blocks = points.split(_CANDIDATES_AT_ONCE)
        closest = closest.maximum(torch.cat([closeness(x, newest).amax(dim=1) for x in blocks]))
        weights = distances(points, closest).double() ** 6
        chosen.append(torch.multinomial(weights, size // 2 // _ROUNDS))
    return torch.cat(chosen)
