"""Scores how unlike the training images each cell is, to find defects that nobody labelled.

It reads a layer that training leaves frozen, since the later ones learn to ignore all else.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from coach_pipeline.contract.labels import Sample
from coach_runtime.images.cell_maps import join_maps, without_boxes
from coach_runtime.images.tiling import Tile
from coach_trainer.anomaly.bank import MemoryBank, Patches
from coach_trainer.duplicates import near_duplicates, outline
from coach_trainer.job import Session

_BANK = 1024
_CANDIDATES = 60_000
_WHITENING = 0.75
_CONTEXT = 3  # Cells along a side, whose features are averaged.
_USUAL_ODDS = 0.25  # Of the peak of a usual image.
_MAX_LEFT_OUT = 0.25  # The share of the images. More near-duplicates are a variant of the product.
FeaturesOf = Callable[[Sample], Iterable[tuple[Tile, Tensor]]]  # (1, width, rows, columns) each.


class UnknownHead(nn.Module):
    usual: Tensor  # The median of the images' highest distances.

    def __init__(self, width: int) -> None:
        super().__init__()
        self.bank = MemoryBank(width, _BANK, _WHITENING, axes=width)
        self.register_buffer("usual", torch.tensor(1.0))

    def forward(self, features: Tensor) -> Tensor:
        """Map (batch, width, rows, columns) to a heat map of half the sides, from 0 to 1."""
        return self.as_score(self.distances(features))

    def distances(self, features: Tensor, without: Tensor | None = None) -> Tensor:
        cells = _cells(features)
        each = self.bank.distances(cells.flatten(0, 2), without)
        return functional.max_pool2d(each.reshape(-1, 1, *cells.shape[1:3]), 2)[:, 0]

    def as_score(self, distance: Tensor) -> Tensor:
        odds = _USUAL_ODDS * (distance / self.usual).square()
        return odds / (1 + odds)


@torch.no_grad()
def fit_unknown(
    head: UnknownHead,
    train: Sequence[Sample],
    valid: Sequence[Sample],
    features_of: FeaturesOf,
    session: Session,
) -> list[float]:
    """Fill the head. Return each image's score as if it were new, outside its labels.

    Labelled objects are learnt too, so that one which the rules allow is not taken for unknown.
    """
    outlines = _fill_bank(head.bank, train, features_of, session)
    duplicates = near_duplicates(outlines)
    samples = [*train, *valid]
    peaks = []
    for row, sample in enumerate(session.track("Scoring for unknown defects", samples)):
        without = torch.zeros(len(train), dtype=torch.bool, device=session.device)
        if row < len(train):
            without[[row, *duplicates[row][: int(_MAX_LEFT_OUT * len(train))]]] = True
        maps = {tile: head.distances(one, without)[0] for tile, one in features_of(sample)}
        size_wh = sample.width, sample.height
        joined = join_maps([one.cpu().numpy() for one in maps.values()], list(maps), size_wh)
        boxes = (label.box_xywh for label in sample.annotations)
        corners = [(x, y, x + width, y + height) for x, y, width, height in boxes]
        peaks.append(float(without_boxes(joined, corners, size_wh).max()))
    # An image that is covered in labels has nothing to score.
    scored = head.usual.new_tensor([peak for peak in peaks if peak])
    if len(scored):
        head.usual.copy_(scored.median())
    return head.as_score(scored).tolist()


def _fill_bank(
    bank: MemoryBank, samples: Sequence[Sample], features_of: FeaturesOf, session: Session
) -> list[Tensor]:
    """Keep a coreset of the images' cells, and return the images' outlines."""
    each = math.ceil(_CANDIDATES / len(samples))
    values, owners, outlines = [], [], []
    for row, sample in enumerate(session.track("Learning what parts look like", samples)):
        stacked = torch.cat([_cells(one)[0] for _, one in features_of(sample)])
        cells = stacked.flatten(0, 1)
        some = torch.randperm(len(cells), device=cells.device)[:each]
        values.append(cells[some])
        owners.append(torch.full_like(some, row))
        outlines.append(outline(stacked))
    patches = Patches(torch.cat(values), torch.cat(owners))
    bank.find_axes(patches.values)
    everyone = torch.ones(len(samples), dtype=torch.bool, device=session.device)
    bank.keep(bank.choose(patches, everyone, everyone, is_suspect=~everyone))
    return outlines


def _cells(features: Tensor) -> Tensor:
    pooled = functional.avg_pool2d(features, _CONTEXT, 1, _CONTEXT // 2, count_include_pad=False)
    return pooled.permute(0, 2, 3, 1)
