"""Images that are sorted into folders."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from coach_pipeline.contract.hashes import json_sha256
from coach_pipeline.datasets.index.listing import list_files
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.datasets.sorted_reading import SortedReader
from coach_pipeline.reporting.summary import Summary, Value


class SortedDataset:
    def __init__(self, kind: type[SortedReader], folder: Path, options: ReadOptions) -> None:
        """Whatever is wrong with it is in `problems`."""
        reader = kind(folder, list_files(folder), replace(options, input_size=None))
        self.problems, self._format, self._good = reader.problems, reader.format, reader.good
        self._labels = reader.sorted_images()

    @cached_property
    def fingerprint(self) -> str:
        return json_sha256({name: one.fingerprint() for name, one in self._labels.splits.items()})

    def files(self) -> Iterator[Path]:
        return (Path(s.path) for split in self._labels.splits.values() for s in split.samples)

    def write(self, path: Path) -> None:
        self._labels.write(path)

    def summary(self) -> Summary:
        splits = self._labels.splits
        counts = {name: Counter(map(one.class_of, one.samples)) for name, one in splits.items()}
        values: dict[str, Value] = {"format": self._format, "classes": len(self._labels.classes)}
        values |= {f"{name}_images": count.total() for name, count in counts.items()}
        rows: list[dict[str, Value]] = [
            {"class": name, "verdict": "ok" if name in self._good else "nok"}
            | {split: count[name] for split, count in counts.items()}
            for name in self._labels.classes
        ]
        return Summary(values, {"images_per_class": rows}, warnings=list(map(str, self.problems)))

    def check(self) -> dict[str, Any]:
        return {
            "ok": not self.problems.errors,
            "format": self._format,
            "classes": self._labels.classes,
            "good_classes": self._good,
            "splits": {n: {"images": len(one.samples)} for n, one in self._labels.splits.items()},
            "problems": [asdict(problem) for problem in self.problems],
        }
