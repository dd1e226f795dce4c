"""Checks a graph that takes `images` against PyTorch, output by output."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.labels import Sample
from coach_pipeline.contract.reference import Reference
from coach_pipeline.reporting.summary import Parity
from coach_runtime import files
from coach_runtime.models.model import Model

TOLERANCE = 1e-3


def check_outputs(
    run_dir: Path,
    model: Model,
    samples: Sequence[Sample],
    pixels_of: Callable[[Sample], NDArray[np.uint8]],
) -> Parity:
    reference = Reference.read(run_dir / files.REFERENCE)
    first = samples[: len(reference.images)]
    worst = reference.differences(model.run({"images": pixels_of(s)[None]}) for s in first)
    faults = [
        f"{name} differ by {gap:.2g}, over the limit of {TOLERANCE}"
        for name, gap in worst.items()
        if gap > TOLERANCE
    ]
    return Parity(
        {f"{n}_difference": gap for n, gap in worst.items()} | {"images": len(first)}, faults
    )
