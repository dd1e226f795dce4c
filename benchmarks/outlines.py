"""The outlines that `coach sort` proposes, with the published ones standing in for the person."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from benchmarks.deployment import wait_until
from benchmarks.figures import Row, Workplace
from benchmarks.runs import shared
from coach_pipeline import GoodParts, ImageDataset
from coach_pipeline.contract.events import ignore
from coach_pipeline.contract.labels import Sample
from coach_pipeline.home.layout import Home
from coach_pipeline.sorting import sam2
from coach_pipeline.sorting.backbone import load_backbone
from coach_pipeline.sorting.clicks import Click, heat_outline
from coach_pipeline.sorting.pile import Pile
from coach_pipeline.training.context import RunContext
from coach_runtime.images.masks import Rle, decode_mask
from coach_runtime.sampling import spread

_GOOD, _FAULTY = 130, 70  # The most photos in a pile.
Mask = NDArray[np.bool_]
Propose = Callable[[Sequence[Click]], Rle | None]


def measure(place: Workplace, split: str = "test") -> Iterator[Row]:
    segmenter = sam2.Sam2(sam2.export(RunContext(place.folder, cache_dir=Home().cache), ignore))
    for name in ("ball-screw", "magnetic-tile-ad", "visa-fryum"):
        good, faulty = _photos(place, name, split)
        pile = _read_pile([*good, *faulty])
        ours, theirs, seconds = [], [], []
        for photo in faulty:
            size = photo.width, photo.height
            heat = pile.heat(photo.sha256)
            assert heat is not None
            for defect in _defects(photo, is_merged=name != "ball-screw"):
                began = time.perf_counter()
                guess = segmenter.guess(photo, heat)
                seconds.append(time.perf_counter() - began)
                ours.append(_overlaps(partial(segmenter.outline, photo), guess, defect))
                by_heat = partial(heat_outline, heat, size)
                theirs.append(_overlaps(by_heat, by_heat(), defect))
        pile.close()
        for clicks in range(3):
            yield Row(
                f"`{name}`, {len(ours)} defects: median IoU with at most {clicks} click(s)",
                f"{_describe([one[clicks] for one in ours])} with SAM 2",
                f"{_describe([one[clicks] for one in theirs])} from the heat map",
                target="0.6" if (name, clicks) == ("ball-screw", 2) else "",
            )
        yield Row(f"`{name}`: the time for a proposal", f"{median(seconds):.2f} s")


def _describe(overlaps: Sequence[float]) -> str:
    return f"{median(overlaps):.2f} ({np.mean(np.greater_equal(overlaps, 0.5)):.0%} reach 0.5)"


def _photos(place: Workplace, name: str, split: str) -> tuple[list[Sample], list[Sample]]:
    """Return good photos of any split, and that split's photos that have masks."""
    kind = ImageDataset if name == "ball-screw" else GoodParts
    splits = kind.validate(shared(place, name)).labels.splits

    def has_mask(sample: Sample) -> bool:
        return any(one.mask for one in sample.annotations)

    good = [s for one in splits.values() for s in one.samples if not has_mask(s)]
    return spread(good, _GOOD), spread(list(filter(has_mask, splits[split].samples)), _FAULTY)


def _read_pile(photos: Sequence[Sample]) -> Pile:
    """Give the heat map its best chance: a pile in which every photo has its true answer."""
    pile = Pile(None, partial(load_backbone, ignore))
    pile.add({photo.sha256: Path(photo.path) for photo in photos})
    good = [s.sha256 for s in photos if not any(one.mask for one in s.annotations)]
    pile.learn(good, [photo.sha256 for photo in photos if photo.sha256 not in good])
    wait_until(lambda: pile.is_whole, 3600)
    return pile


def _defects(photo: Sample, is_merged: bool) -> list[Mask]:
    """Return each published outline. Of one mask for all defects, return its largest piece."""
    masks = [decode_mask(one.mask) for one in photo.annotations if one.mask]
    if not is_merged:
        return masks
    pieces, _ = ndimage.label(masks[0], np.ones((3, 3)))
    return [pieces == np.bincount(pieces[masks[0]]).argmax()]


def _overlaps(propose: Propose, guess: Rle, defect: Mask) -> list[float]:
    """Return the IoU with no click, one and two. The person undoes a click that makes it worse."""

    def outline(*clicks: Click) -> Mask:
        rle = propose(clicks)
        return decode_mask(rle) if rle else np.zeros_like(defect)

    first, _ = _middle(defect, True)
    masks = [decode_mask(guess), outline(first)]
    errors = _middle(defect & ~masks[1], True), _middle(masks[1] & ~defect, False)
    second, _ = max(errors, key=lambda error: error[1])
    masks.append(outline(first, second))
    overlaps = [(mask & defect).sum() / (mask | defect).sum() for mask in masks]
    return list(np.maximum.accumulate(overlaps))


def _middle(mask: Mask, is_defect: bool) -> tuple[Click, float]:
    """Return a click on the place that lies deepest in the mask, and how deep that is."""
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    y, x = np.unravel_index(depth.argmax(), depth.shape)
    return Click(int(x), int(y), is_defect), float(depth.max())
