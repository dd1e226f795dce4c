"""`reference.json` for a graph that is compared with PyTorch output by output."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from coach_runtime.stored import Stored

Outputs = Mapping[str, NDArray[Any]]
IMAGES = 4  # The first of the validation split.
_VALUES = 128  # Of each output, so many of its largest and as many spread evenly.


class Reference(Stored):
    # For each image and output, values by their place in the flattened array.
    images: list[dict[str, dict[int, float]]]

    @classmethod
    def of(cls, images: Iterable[Outputs]) -> Self:
        return cls(images=[{name: _some(v.ravel()) for name, v in one.items()} for one in images])

    def differences(self, images: Iterable[Outputs]) -> dict[str, float]:
        """Return each output's largest gap, as a share of its largest value if that is over 1."""
        worst: dict[str, float] = {}
        for expected, found in zip(self.images, images, strict=True):
            for name, values in expected.items():
                ours = np.array(list(values.values()))
                gap = abs(found[name].ravel()[list(values)] - ours).max() / max(abs(ours).max(), 1)
                worst[name] = max(worst.get(name, 0.0), float(np.nan_to_num(gap, nan=np.inf)))
        return worst


def _some(values: NDArray[Any]) -> dict[int, float]:
    spread = np.linspace(0, len(values) - 1, _VALUES).astype(int)
    return {int(n): float(values[n]) for n in (*values.argsort()[-_VALUES:], *spread)}
