"""Scores each patch by its distance to the nearest good one, as PatchCore does.

Distances to the memory bank are taken along the principal axes alone, which keeps the bank small.
What lies off those axes is added, since good parts have little of it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from coach_pipeline.contract.cross_validation import MIN_SCORES, HeldOut, fit_log_normal
from coach_pipeline.contract.labels import Sample
from coach_runtime.models.patch_graph import InspectorDescription, PatchGrid
from coach_trainer.patches import PatchFeatures, PatchModel, PatchTrainer, near_duplicates, outline

_BANK, _CANDIDATES = 6144, 100_000  # Patches.
_ROUNDS = 6
_WORST_PATCHES = 4  # An image's score is their mean.
_ROWS_AT_ONCE, _BANK_ROWS_AT_ONCE = 4096, 128
_SCREENING_BANK = 4096
_WITNESSES = 3  # In screening, a patch is ordinary only if so many others lie near it.
_CLEANEST = 0.75  # The share of the images that the second screening compares with.
# A patch's rarity is how far it lies from being in this share of the other images, within limits.
_RARE_IN, _MIN_RARE_IN, _MAX_RARE_IN = 0.025, 2, 4
_RAREST = 0.05  # A share of the bank.
_FARTHEST = 4.0  # A squared distance, as features have unit length.
_FEW_DUPLICATES, _MIN_DUPLICATES = 0.05, 4  # A share of the images, and a count.
_ANOTHER_VARIANT = 1.2  # How much higher an image scores when its whole variant is left out.
_FAR = 3  # An outlier lies so many standard deviations above the usual score.
_FAR_FROM_PEERS = 2.5
_PEERS, _MIN_PEERS = 0.15, 5  # A share of the images, and a count.


class MemoryBank(PatchModel):
    outputs = ("score", "heatmap")
    bank: Tensor

    def __init__(self, backbone: PatchFeatures) -> None:
        super().__init__(backbone)
        self.register_buffer("bank", torch.zeros(self.axes.shape[1], _BANK))

    def head(self, centred: Tensor) -> tuple[Tensor, ...]:
        heatmap = _distances(centred, _gap(centred @ self.axes, self.bank))
        return _score(heatmap.flatten(1)), heatmap


def _distances(centred: Tensor, gaps: Tensor) -> Tensor:
    """Return distances from 0 to 1, as features have unit length."""
    return ((centred.square().sum(dim=-1) + gaps).clamp(min=1e-6).sqrt() / 2).clamp(max=1)


def _gap(points: Tensor, bank: Tensor) -> Tensor:
    """Return each point's squared distance to its nearest column, less its own squared length."""
    return -2 * (points @ bank - bank.square().sum(dim=0) / 2).amax(dim=-1)


def _score(distances: Tensor) -> Tensor:
    return distances.topk(_WORST_PATCHES).values.mean(dim=-1)


@dataclass(frozen=True)
class _Patches:
    """Some images' patches, along the principal axes."""

    points: Tensor  # (patches, axes)
    owners: Tensor  # The image that each came from.

    def __getitem__(self, rows: Tensor) -> "_Patches":
        return _Patches(self.points[rows], self.owners[rows])

    def of(self, is_wanted: Tensor) -> "_Patches":
        return self[is_wanted[self.owners]]

    def sample(self, count: int) -> "_Patches":
        return self[torch.randperm(len(self.owners), device=self.owners.device)[:count]]

    def score(self, centred: Tensor, axes: Tensor, without: Sequence[int], rank: int = 1) -> float:
        """Score an image by each patch's `rank`-th nearest, among those of the other images."""
        is_other = ~torch.isin(self.owners, self.owners.new_tensor(without))
        if is_other.sum() < rank:
            return 1.0
        bank = self.points[is_other].T
        patches = centred.flatten(0, 1)
        gaps = bank.square().sum(dim=0) - 2 * (patches @ axes) @ bank
        nearest = gaps.amin(dim=1) if rank == 1 else gaps.topk(rank, largest=False).values[:, -1]
        return float(_score(_distances(patches, nearest)))


class AnomalyTrainer(PatchTrainer):
    model: MemoryBank

    def build(self, backbone: PatchFeatures) -> MemoryBank:
        return MemoryBank(backbone)

    @torch.no_grad()
    def fit(self) -> dict[str, Any]:
        places = [("train", row) for row in range(len(self.train.samples))]
        places += [("valid", row) for row in self.good_valid_rows()]
        splits = {"train": self.train, "valid": self.valid}
        good = [splits[name].samples[row] for name, row in places]
        is_train = torch.tensor([name == "train" for name, _ in places], device=self.session.device)

        self.find_axes(good)
        patches, outlines, surfaces = self._survey(good)
        looks_faulty, is_suspect = self._screen(good, patches, surfaces)
        is_learnt = is_train & ~looks_faulty
        if not is_learnt.any():  # Then it is valid that differs from train.
            looks_faulty = torch.zeros_like(is_train)
            is_learnt = is_train
        self.find_axes([one for one, is_in in zip(good, is_learnt.tolist(), strict=True) if is_in])
        patches = self._survey(good)[0].of(~looks_faulty)
        candidates = patches.of(is_learnt)
        bank = _denoised(candidates[_coreset(candidates.points)], patches, is_suspect)
        self.model.bank.copy_(bank.points.T)

        duplicates = near_duplicates(outlines)
        scores = self._held_out_scores(good, bank, duplicates)
        rows = zip(places, scores, duplicates, looks_faulty.tolist(), strict=True)
        held_out = [
            HeldOut(split=name, row=row, score=score, near_duplicates=len(alike), looks_faulty=flag)
            for (name, row), score, alike, flag in rows
        ]
        self.keep_scores(held_out)
        return {"images": int(is_learnt.sum()), "patches_kept": len(bank.points.unique(dim=0))}

    def _survey(self, samples: Sequence[Sample]) -> tuple[_Patches, list[Tensor], Tensor]:
        """Return some patches of each image, its outline, and its median patch."""
        each = math.ceil(_CANDIDATES / len(samples))
        points, owners, outlines, surfaces = [], [], [], []
        for row, centred in enumerate(self.centred(samples)):
            projected = centred @ self.model.axes
            flat = projected.flatten(0, 1)
            points.append(flat[torch.randperm(len(flat))[:each]])
            owners.append(torch.full([len(points[-1])], row, device=flat.device))
            outlines.append(outline(projected))
            surfaces.append(flat.median(dim=0).values)
        return _Patches(torch.cat(points), torch.cat(owners)), outlines, torch.stack(surfaces)

    def _screen(
        self, samples: Sequence[Sample], patches: _Patches, surfaces: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Flag the images that look faulty, and the suspect ones, which may hold a faint defect.

        Parts with the same defect must not excuse each other, so the first pass asks for several
        near patches, and the second uses its cleanest images.
        """

        def scores(task: str, bank: _Patches, rank: int) -> Tensor:
            bank = bank.sample(_SCREENING_BANK)
            images = enumerate(self.centred(self.session.track(task, samples)))
            return surfaces.new_tensor(
                [bank.score(centred, self.model.axes, [row], rank) for row, centred in images]
            )

        first = scores("Ranking the good images", patches, _WITNESSES)
        cleanest = patches.of(first <= first.quantile(_CLEANEST))
        second = scores("Looking for faulty ones", cleanest, 1)
        is_outlier = _find_outliers(second, surfaces)
        is_suspect = (second > second.quantile(_CLEANEST)) & (len(samples) >= MIN_SCORES)
        is_corrected = is_outlier.new_tensor([sample.is_corrected for sample in samples])
        return is_outlier & ~is_corrected, is_suspect & ~is_corrected

    def _held_out_scores(
        self, samples: Sequence[Sample], bank: _Patches, duplicates: Sequence[Sequence[int]]
    ) -> Iterator[float]:
        """Score each image without its own patches, and without its near-duplicates'."""
        few = max(round(_FEW_DUPLICATES * len(samples)), _MIN_DUPLICATES)
        images = self.centred(self.session.track("Scoring each good image", samples))
        for row, (centred, alike) in enumerate(zip(images, duplicates, strict=True)):
            score = bank.score(centred, self.model.axes, [row, *alike[:few]])
            if len(alike) > few:
                # So many may be a variant of the product, which the others cannot stand in for.
                strict = bank.score(centred, self.model.axes, [row, *alike])
                score = strict if strict < _ANOTHER_VARIANT * score else score
            yield score

    def describe(self, grid: PatchGrid) -> InspectorDescription:
        return InspectorDescription(grid, self.train.good, self.train.good)


def _denoised(bank: _Patches, patches: _Patches, is_suspect: Tensor) -> _Patches:
    """Drop the suspect images' rarest patches from the bank, much as SoftPatch does.

    The coreset favours rare patches, so it would keep a faint defect, and pass every part like it.
    """
    images = len(is_suspect)
    rank = min(max(round(_RARE_IN * images), _MIN_RARE_IN), _MAX_RARE_IN)
    lengths = patches.points.square().sum(dim=1)
    rarities = []
    for rows in torch.arange(_BANK, device=lengths.device).split(_BANK_ROWS_AT_ONCE):
        points, owners = bank.points[rows], bank.owners[rows]
        squares = points.square().sum(dim=1, keepdim=True) + lengths - 2 * points @ patches.points.T
        to_images = squares.new_full((len(rows), images), _FARTHEST)
        to_images.scatter_reduce_(1, patches.owners.expand_as(squares), squares, "amin")
        to_images.scatter_(1, owners[:, None], _FARTHEST)
        rarities.append(to_images.topk(rank, largest=False).values[:, -1])
    rarity = torch.cat(rarities)
    kept = bank[~(is_suspect[bank.owners] & (rarity > rarity.quantile(1 - _RAREST)))]
    return kept[torch.arange(_BANK, device=rarity.device) % len(kept.owners)]


def _coreset(points: Tensor) -> Tensor:
    """Choose the bank: half at random, and the rest in rounds, from the points least covered."""
    if len(points) <= _BANK:
        return torch.arange(_BANK, device=points.device) % len(points)
    lengths = points.square().sum(dim=1)
    chosen = [torch.randperm(len(points), device=points.device)[: _BANK // 2]]
    nearest = math.inf + lengths
    for _ in range(_ROUNDS):
        gaps = torch.cat([_gap(some, points[chosen[-1]].T) for some in points.split(_ROWS_AT_ONCE)])
        nearest = torch.minimum(nearest, lengths + gaps)
        chosen.append(torch.multinomial(nearest.clamp(min=1e-6) ** 3, _BANK // 2 // _ROUNDS))
    return torch.cat(chosen)


def _find_outliers(scores: Tensor, surfaces: Tensor) -> Tensor:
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
