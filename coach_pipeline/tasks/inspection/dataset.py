"""Images that are sorted into folders."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from coach_pipeline.datasets.index import cache
from coach_pipeline.datasets.index.listing import list_files
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.datasets.sorted_reading import ClassReader, GoodPartsReader, SortedReader
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.label_sheets import draw_overview
from coach_runtime.storage import json_sha256


class SortedDataset:
    _reader: ClassVar[type[SortedReader]]

    @classmethod
    def validate(cls, folder: str | os.PathLike[str], **options: Any) -> Self:
        """Raises DatasetError with all that is wrong. The options are coach.yaml's."""
        (
            dataset := cls(Path(folder), ReadOptions(DatasetOptions(**options)))
        ).problems.raise_errors()
        return dataset

    def __init__(self, folder: Path, options: ReadOptions) -> None:
        """Whatever is wrong with it is in `problems`."""
        reader = self._reader(folder, list_files(folder), replace(options, input_size=None))
        self.problems, self._format, self._good = reader.problems, reader.format, reader.good
        self.labels, self._folder = reader.sorted_images(), folder

    @cached_property
    def fingerprint(self) -> str:
        return json_sha256({name: one.fingerprint() for name, one in self.labels.splits.items()})

    def files(self) -> Iterator[Path]:
        return (Path(s.path) for split in self.labels.splits.values() for s in split.samples)

    def write(self, path: Path) -> None:
        self.labels.write(path)

    def summary(self) -> Summary:
        splits = self.labels.splits
        counts = {name: Counter(map(one.class_of, one.samples)) for name, one in splits.items()}
        values: dict[str, Value] = {"format": self._format, "classes": len(self.labels.classes)}
        values |= {f"{name}_images": count.total() for name, count in counts.items()}
        rows: list[dict[str, Value]] = [
            {"class": name, "verdict": "ok" if name in self._good else "nok"}
            | {split: count[name] for split, count in counts.items()}
            for name in self.labels.classes
        ]
        sheet = draw_overview(self.labels, cache.folder_for(self._folder) / "samples.jpg", None)
        warnings = list(map(str, self.problems))
        return Summary(values, {"images_per_class": rows}, {"samples": sheet}, warnings)

    def check(self) -> dict[str, Any]:
        return {
            "ok": not self.problems.errors,
            "format": self._format,
            "classes": self.labels.classes,
            "good_classes": self._good,
            "splits": {n: {"images": len(one.samples)} for n, one in self.labels.splits.items()},
            "problems": [asdict(problem) for problem in self.problems],
        }


class GoodParts(SortedDataset):
    """A dataset for `Anomaly`. Get one from `validate`."""

    _reader = GoodPartsReader


class ClassFolders(SortedDataset):
    """A dataset for `Classifier`. Get one from `validate`."""

    _reader = ClassReader
