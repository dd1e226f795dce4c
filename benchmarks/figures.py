"""What the parts of `make bench` share."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from coach_pipeline import ImageDataset
from coach_pipeline.contract.average_precision import average_precision
from coach_pipeline.contract.labels import Split


@dataclass(frozen=True)
class Workplace:
    dataset: Path
    folder: Path
    is_short: bool = False  # It then shows only that the benchmark works.

    def scaled(self, count: int, least: int = 1) -> int:
        return max(count // 50, least) if self.is_short else count

    def split(self, name: str) -> Split:
        return ImageDataset.validate(self.dataset).labels.splits[name]


@dataclass(frozen=True)
class Row:
    work: str
    coach: str
    baseline: str = ""
    ratio: str = ""
    target: str = ""


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def spread(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """The median of the paired ratios, and their range."""
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def results_on(model: Any, split: Split, chosen: slice = slice(None)) -> list[dict[str, Any]]:
    samples = split.samples[chosen]
    found = model.infer_batch([sample.path for sample in samples], min_confidence=0)
    return [r for sample, one in zip(samples, found, strict=True) for r in one.to_coco(sample.id)]


def scores(split: Split, results: Sequence[Mapping[str, Any]]) -> str:
    score = average_precision(split, results)[0]
    return f"AP {score.ap:.3f}, AP50 {score.ap50:.3f}"
