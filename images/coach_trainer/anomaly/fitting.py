"""Fits an `AnomalyHead` to good parts and a few faulty ones, in memory that does not grow."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coach_pipeline.contract.cross_validation import MIN_SPREAD
from coach_pipeline.contract.labels import Sample
from coach_runtime.sampling import spread
from coach_trainer.anomaly.bank import ROWS_AT_ONCE, MemoryBank, Patches, closeness, distances
from coach_trainer.anomaly.head import AnomalyHead, Features, log_contrast
from coach_trainer.anomaly.known import MAX_PATCHES
from coach_trainer.anomaly.scores import long_tailed_spread
from coach_trainer.anomaly.screening import screen
from coach_trainer.duplicates import near_duplicates, outline
from coach_trainer.job import Session

_CANDIDATES = 60_000  # Patches.
_NEIGHBOURS = 64  # Of a patch in the bank, whose contrast is usual there.
_CONTRAST_RANK = 2  # So that one speck allows no others.
_RARE_CONTRAST = 0.2  # The share of the images that have it somewhere.
_SHARPNESS = 20  # For a usual squared distance of 1 between neighbours.
_DEFECT_PATCHES = 4
_FEW_DUPLICATES, _MIN_DUPLICATES = 0.05, 4  # A share of the images, and a count.
_ANOTHER_VARIANT = 1.2  # How much higher an image scores when its whole variant is left out.
_MAX_REFITTED, _FOLDS = 64, 16  # Images, and the groups that are left out of the axes in turn.


@dataclass(frozen=True)
class Fit:
    """For each good image."""

    scores: list[float]  # From a head that has seen neither it nor its near-duplicates.
    near_duplicates: list[int]


@dataclass(frozen=True)
class _Survey:
    """Some patches of each good image, and its median patch."""

    early: Patches
    late: Patches
    contrast: Patches
    surfaces: Tensor
    share: float  # Of the patches, that it has.


class Fitting:
    def __init__(
        self, head: AnomalyHead, session: Session, features_of: Callable[[Sample], Features]
    ) -> None:
        self._head = head
        self._session = session
        self._features_of = features_of
        self._examples = torch.zeros_like(head.known.offsets)
        self._defects: list[Tensor] = []
        self._banks: list[tuple[MemoryBank, Patches, Patches]] = []  # With all, and the chosen.

    @torch.no_grad()
    def learn_good(self, good: Sequence[Sample], trained: int) -> tuple[Tensor, Tensor]:
        """Fill the head from the first so many images. Flag the faulty-looking, and the learnt."""
        head = self._head
        survey = self._survey(good)
        looks_faulty, is_suspect = self._screen(good, survey)
        is_train = torch.arange(len(good), device=looks_faulty.device) < trained
        if looks_faulty[is_train].all():  # Then it is valid that differs from train.
            looks_faulty = torch.zeros_like(is_train)
        is_learnt = is_train & ~looks_faulty

        for bank, patches in ((head.early, survey.early), (head.late, survey.late)):
            learnt = patches.of(is_learnt)
            bank.find_axes(learnt.values)
            chosen = bank.choose(patches, is_learnt, ~looks_faulty, is_suspect)
            bank.keep(chosen)
            self._banks.append((bank, learnt, chosen))
        self._learn_contrast(head.late.project(survey.late.of(is_learnt)), survey, is_learnt)

        head.layout_axes.copy_(head.late.axes[:, : head.layout_axes.shape[1]])
        rows = spread(is_learnt.nonzero()[:, 0].tolist(), len(head.layouts))
        layouts = torch.stack([head.layout_of(self._features_of(good[row]).late) for row in rows])
        repeated = torch.arange(len(head.layouts), device=layouts.device) % len(rows)
        head.layouts.copy_(layouts[repeated])
        head.layout_owners.copy_(repeated.new_tensor(rows)[repeated])
        return looks_faulty, is_learnt

    @torch.no_grad()
    def learn_faulty(self, sample: Sample, is_defect: Tensor | None) -> None:
        """Keep the mean of an example's oddest patches, among those flagged, if any are."""
        patches = self._features_of(sample).late.flatten(0, 1)
        if is_defect is not None:
            patches = patches[is_defect]
        self._examples[len(self._defects)] = 1
        self._defects.append(self._oddest(patches, _DEFECT_PATCHES).mean(dim=0))

    @torch.no_grad()
    def calibrate(self, good: Sequence[Sample], looks_faulty: Tensor) -> Fit:
        """Score each good image as if it were new, and put the checks on one scale by that."""
        head = self._head
        duplicates = self.find_duplicates(good)
        if self._defects:
            self._fit_known(good, (~looks_faulty).nonzero()[:, 0].tolist(), duplicates)
        scores = self._held_out_scores(good, duplicates)
        logs = scores[~looks_faulty].log()
        # With no examples, the last check stays off: its score is far under the default `usual`.
        used = slice(None if self._defects else -1)
        head.usual[used] = logs.quantile(0.5, dim=0)[used]
        head.spread[used] = long_tailed_spread(logs).clamp(min=MIN_SPREAD)[used]
        return Fit(head.combine(scores).sigmoid().tolist(), [len(alike) for alike in duplicates])

    @torch.no_grad()
    def find_duplicates(self, samples: Sequence[Sample]) -> list[list[int]]:
        bank = self._head.late
        embedded = (bank.embed(self._features_of(sample).late) for sample in samples)
        return near_duplicates([outline(one[..., : len(bank.points)]) for one in embedded])

    def _survey(self, samples: Sequence[Sample]) -> _Survey:
        each = math.ceil(_CANDIDATES / len(samples))
        early, late, contrast, owners, surfaces = [], [], [], [], []
        for row, sample in enumerate(self._session.track("Computing frozen features", samples)):
            features = self._features_of(sample)
            some = torch.randperm(len(features.contrast), device=features.late.device)[:each]
            early.append(features.early.flatten(0, 1)[some])
            late.append(features.late.flatten(0, 1)[some])
            contrast.append(features.contrast[some])
            owners.append(torch.full_like(some, row))
            surfaces.append(features.late.flatten(0, 1).median(dim=0).values)
        owner = torch.cat(owners)
        early_patches, late_patches, contrasts = (
            Patches(torch.cat(values), owner) for values in (early, late, contrast)
        )
        share = min(each / len(features.contrast), 1)
        return _Survey(early_patches, late_patches, contrasts, torch.stack(surfaces), share)

    def _screen(self, samples: Sequence[Sample], survey: _Survey) -> tuple[Tensor, Tensor]:
        """Screen the images. One that a person has called good is never flagged."""
        bank = self._head.late
        bank.find_axes(survey.late.values)

        def embed_each(task: str) -> Iterator[Tensor]:
            for sample in self._session.track(task, samples):
                yield bank.embed(self._features_of(sample).late.flatten(0, 1))

        is_outlier, is_suspect = screen(embed_each, bank.project(survey.late), survey.surfaces)
        is_corrected = is_outlier.new_tensor([sample.is_corrected for sample in samples])
        return is_outlier & ~is_corrected, is_suspect & ~is_corrected

    def _learn_contrast(self, projected: Patches, survey: _Survey, is_learnt: Tensor) -> None:
        """Give each patch in the late bank the most contrast that good patches like it have."""
        head = self._head
        contrast = log_contrast(survey.contrast.of(is_learnt).values)
        others = projected.values.T.contiguous()
        most, gaps = [], []
        for points in head.late.points.T.split(ROWS_AT_ONCE):
            nearest = closeness(points, others).topk(min(_NEIGHBOURS, len(contrast)))
            most.append(contrast[nearest.indices].topk(_CONTRAST_RANK, dim=1).values[:, -1])
            gaps.append(distances(points, nearest.values[:, -1]))
        # Half way to what any patch has, since a speck makes its patch like the good specks'.
        rank = math.ceil(_RARE_CONTRAST * int(is_learnt.sum()) * survey.share)
        anywhere = contrast.topk(rank, dim=0).values[-1]
        head.most_contrast.copy_((torch.cat(most) + anywhere) / 2)
        head.sharpness.copy_(_SHARPNESS / torch.cat(gaps).median().square().clamp(min=0.02))

    def _oddest(self, patches: Tensor, count: int, without: Tensor | None = None) -> Tensor:
        """Return so many of the patches, from the furthest from the late bank."""
        oddness = self._head.late.distances(patches, without)
        return patches[oddness.topk(min(count, len(oddness))).indices]

    def _fit_known(
        self, good: Sequence[Sample], rows: list[int], duplicates: Sequence[Sequence[int]]
    ) -> None:
        """Fit the examples' filters against the oddest patches that those rows have when new."""
        known = self._head.known
        bank = self._head.late
        odd = []
        for row in spread(rows, MAX_PATCHES // known.odd_patches):
            without = self._flags(len(good), [row, *duplicates[row][: _few(len(good))]])
            patches = self._features_of(good[row]).late.flatten(0, 1)
            odd.append(self._oddest(patches, known.odd_patches, without))
        known.fit(torch.stack(self._defects), torch.stack(odd), bank.axes * bank.scales)

    def _flags(self, count: int, rows: Sequence[int]) -> Tensor:
        flags = torch.zeros(count, dtype=torch.bool, device=self._examples.device)
        flags[list(rows)] = True
        return flags

    def _held_out_scores(
        self, samples: Sequence[Sample], duplicates: Sequence[Sequence[int]]
    ) -> Tensor:
        """Return (images, checks): scores without the image itself and its near-duplicates."""
        head = self._head
        few = _few(len(samples))

        def scores_without(features: Features, rows: list[int]) -> list[float]:
            without = self._flags(len(samples), rows)
            if without[head.layout_owners].all():  # Something must be left to compare with.
                without[rows[1:]] = False
            # Small tensors that are kept would pin the heap between the large ones.
            return head.check(features, self._examples, without)[0].tolist()

        def score(row: int) -> list[float]:
            features = self._features_of(samples[row])
            alike = duplicates[row]
            scores = scores_without(features, [row, *alike[:few]])
            if len(alike) <= few:
                return scores
            # So many may be a variant of the product, which the others cannot stand in for.
            strict = scores_without(features, [row, *alike])
            return strict if strict[0] < _ANOTHER_VARIANT * scores[0] else scores

        # The axes of a few images fit those images better than new ones, so they are found anew.
        is_refitted = len(samples) <= _MAX_REFITTED
        fold_size = math.ceil(len(samples) / _FOLDS)
        scores = []
        for row in self._session.track("Scoring each good image", range(len(samples))):
            if is_refitted and row % fold_size == 0:
                self._refit_axes(range(row, row + fold_size))
            scores.append(score(row))
        if is_refitted:
            self._refit_axes(range(0))
        return self._examples.new_tensor(scores)

    def _refit_axes(self, without: range) -> None:
        """Find each bank's axes again, from all the learnt images but those."""
        for bank, patches, chosen in self._banks:
            is_other = (patches.owners < without.start) | (patches.owners >= without.stop)
            bank.find_axes(patches.values[is_other] if is_other.any() else patches.values)
            bank.keep(chosen)


def _few(images: int) -> int:
    """Return the most near-duplicates of an image that cannot be a variant of the product."""
    return max(round(_FEW_DUPLICATES * images), _MIN_DUPLICATES)
