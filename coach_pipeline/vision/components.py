"""Connected components of a binary mask, with numpy alone."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Component(NamedTuple):
    left: int
    top: int
    mask: NDArray[np.bool_]  # Within its box.

    @property
    def box(self) -> tuple[int, int, int, int]:
        height, width = self.mask.shape
        return self.left, self.top, self.left + width, self.top + height

    def overlap(self, other: "Component") -> int:
        """In pixels."""
        left, top = max(self.left, other.left), max(self.top, other.top)
        right, bottom = map(min, self.box[2:], other.box[2:])
        if right <= left or bottom <= top:
            return 0
        ours, theirs = (
            one.mask[top - one.top : bottom - one.top, left - one.left : right - one.left]
            for one in (self, other)
        )
        return int(np.count_nonzero(ours & theirs))


def components(mask: NDArray[np.bool_]) -> Iterator[Component]:
    """Pixels that touch at a side or a corner belong together. The topmost comes first."""
    stride = mask.shape[1] + 1
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    starts, ends = edges[::2], edges[1::2]  # Of each row's runs.
    above = zip(
        ends.searchsorted(starts - stride).tolist(),
        starts.searchsorted(ends - stride, side="right").tolist(),
        strict=True,
    )
    leaders = list(range(len(starts)))

    def leader(run: int) -> int:
        while leaders[run] != run:
            leaders[run] = leaders[leaders[run]]
            run = leaders[run]
        return run

    for run, touching in enumerate(above):
        for other in range(*touching):
            leaders[leader(run)] = leader(other)
    groups: dict[int, list[int]] = {}
    for run in range(len(starts)):
        groups.setdefault(leader(run), []).append(run)
    for runs in groups.values():
        (rows, lefts), rights = np.divmod(starts[runs], stride), ends[runs] % stride
        top, left = int(rows[0]), int(lefts.min())
        changes = np.zeros((rows[-1] - top + 1, rights.max() - left + 1), np.bool_)
        changes[rows - top, lefts - left] = changes[rows - top, rights - left] = True
        yield Component(left, top, np.logical_xor.accumulate(changes, axis=1)[:, :-1])
