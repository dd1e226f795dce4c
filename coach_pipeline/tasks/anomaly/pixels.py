"""How well heat maps lie on the masks: pixel AUROC, and per-region overlap (PRO)."""

import numpy as np

from coach_pipeline.contract.labels import SortedSplit
from coach_pipeline.reporting.summary import Value
from coach_pipeline.tasks.inspection.parts import Predictions
from coach_runtime.images.drawing import enlarged
from coach_runtime.images.masks import components, decode_mask

_LEVELS = 10_000
_MAX_FALSE_POSITIVES = 0.3  # PRO is the mean overlap up to this rate, as in MVTec AD.


def score_pixels(split: SortedSplit, predictions: Predictions) -> dict[str, Value]:
    """Nothing without masks. A faulty part that has none is left out."""
    if not split.has_masks:
        return {}
    sound, faulty, regions = np.zeros((3, _LEVELS + 1))
    for sample, prediction in zip(split.samples, predictions, strict=True):
        if not (rle := sample.annotations[0].mask) and split.is_faulty(sample):
            continue
        heat = enlarged(prediction["patch_map"], (sample.width, sample.height))
        levels = (_LEVELS * (1 - heat.clip(0, 1))).astype(np.int16)  # The hottest first.
        mask = decode_mask(rle) if rle else np.zeros(levels.shape, np.bool_)
        sound += np.bincount(levels[~mask], minlength=len(sound))
        for one in components(mask):
            inside = levels[one.top : one.box[3], one.left : one.box[2]][one.mask]
            faulty += (counts := np.bincount(inside, minlength=len(sound)))
            regions += counts / len(inside)
    if not sound.any():
        return {}
    false, true, overlap = (np.append(0, c.cumsum() / c.sum()) for c in (sound, faulty, regions))
    rates = np.linspace(0, _MAX_FALSE_POSITIVES, 1000)
    return {
        "pixel_auroc": float(np.trapezoid(true, false)),
        "pro": float(np.interp(rates, false, overlap).mean()),
    }
