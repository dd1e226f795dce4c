"""Chooses which images an epoch shows, and which of their objects."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from coach_pipeline.contract.labels import Annotation, Sample

_MAX_GOOD = 0.3  # The share of the views that images without objects may take.
_ANYWHERE = 0.15  # The share of a labelled image's crops that need not show an object.
_MAX_REPEATS = 8


class Sampler:
    """Rare classes are shown more often, by the square root of their rarity, as in LVIS."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._samples = samples
        present = [{a.label for a in sample.annotations if not a.crowd} for sample in samples]
        images = Counter(label for labels in present for label in labels)
        commonest = max(images.values(), default=1)
        repeats = {c: min((commonest / n) ** 0.5, _MAX_REPEATS) for c, n in images.items()}
        weights = np.array([max(map(repeats.__getitem__, labels), default=0) for labels in present])
        is_good = weights == 0
        allowed = weights.sum() * _MAX_GOOD / (1 - _MAX_GOOD) or 1
        weights = np.where(is_good, min(allowed / max(is_good.sum(), 1), 1), weights)
        self._bounds = weights.cumsum() / weights.sum()
        self._objects = Counter(a.label for sample in samples for a in sample.annotations)

    def sample(self, position: float) -> Sample:
        """Return the image at a position from 0 to 1. Even positions give each its share."""
        index = int(self._bounds.searchsorted(position, side="right"))
        return self._samples[min(index, len(self._samples) - 1)]

    def focus(self, sample: Sample, rng: np.random.Generator) -> Annotation | None:
        """Draw the object that a crop should show."""
        objects = [a for a in sample.annotations if not a.crowd]
        if not objects or rng.random() < _ANYWHERE:
            return None
        weights = np.array([self._objects[a.label] ** -0.5 for a in objects])
        return objects[rng.choice(len(objects), p=weights / weights.sum())]
