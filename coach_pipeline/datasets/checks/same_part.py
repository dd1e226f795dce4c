"""Tells two pictures of one part from two parts that a fixed camera makes look alike."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from coach_pipeline.contract.labels import Sample
from coach_runtime.sampling import spread

Detail = NDArray[np.float32]

_SIDE, _COARSE_SIDE = 128, 32
_REFERENCES = 24
# On the five shared sets from a fixed camera, different parts reach 0.70. Most copies that are
# shrunk, brightened and compressed pass 0.8, as do some later frames of one part.
_MIN_CORRELATION = 0.76


def are_same_part(
    pairs: Iterable[tuple[Sample, Sample]], others: Sequence[Sample]
) -> Iterator[bool]:
    """Tell for each pair whether it shares fine detail that the `others` do not have."""
    references: dict[str, Detail] = {}
    for first, second in pairs:
        references = references or {s.sha256: _detail(s) for s in spread(others, _REFERENCES)}
        own = first.sha256, second.sha256
        common = [detail.ravel() for sha256, detail in references.items() if sha256 not in own]
        yield _correlation(_detail(first), _detail(second), common) >= _MIN_CORRELATION


def _detail(sample: Sample) -> Detail:
    """Return the picture at a fixed size, less its coarse shapes and light."""
    fine = sample.open().convert("F").resize((_SIDE, _SIDE), Image.Resampling.BOX)
    coarse = fine.reduce(_SIDE // _COARSE_SIDE).resize(fine.size, Image.Resampling.BILINEAR)
    return np.asarray(np.asarray(fine) - np.asarray(coarse), np.float32)


def _correlation(first: Detail, second: Detail, common: Sequence[Detail]) -> float:
    """Correlate what is left of the two once the `common` details are fitted and taken away."""
    turns = [np.rot90(side, count) for side in (first, first.T) for count in range(4)]
    turned = max(turns, key=lambda one: float((one * second).sum()))
    pair = np.column_stack([turned.ravel(), second.ravel()])
    if common:
        basis = np.column_stack(common)
        pair -= basis @ np.linalg.lstsq(basis, pair, rcond=1e-3)[0]
    ours, theirs = pair.T
    return float(ours @ theirs / max(np.linalg.norm(ours) * np.linalg.norm(theirs), 1e-6))
