"""Labelled images, in any format that coach reads."""

import hashlib
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from coach_pipeline.contract.labels import LabelledImages
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.index import cache
from coach_pipeline.datasets.index.listing import list_files, signature
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.reading import Reader, ReadOptions, count_objects
from coach_pipeline.reporting.summary import Summary, Value
from coach_pipeline.tasks.detection.overview import plot_box_sizes
from coach_pipeline.tasks.label_sheets import draw_overview
from coach_runtime.storage import json_sha256
from coach_runtime.stored import Stored


@dataclass(frozen=True)
class ImageDataset:
    """A dataset that has been read and checked. Get one from `validate`."""

    labels: LabelledImages
    problems: Problems
    _folder: Path
    _format: str | None
    _input_size: int | None

    @classmethod
    def validate(cls, folder: str | os.PathLike[str], **options: Any) -> Self:
        """Read the labels and every image. Raises DatasetError with all that is wrong.

        The options are coach.yaml's: rename, ignore, drop_leaks, valid_share, split_seed and
        bit_depth.
        """
        return cls.read(Path(folder), ReadOptions(DatasetOptions(**options)))

    @classmethod
    def read(cls, folder: Path, read_options: ReadOptions) -> Self:
        reader = Reader(folder, list_files(folder), read_options)
        reader.problems.raise_errors()
        return cls(
            reader.labels,
            reader.problems,
            folder,
            reader.format,
            read_options.stretched_size,
        )

    @property
    def classes(self) -> list[str]:
        return list(self.labels.classes)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels' files and the labels, wherever they lie and whenever touched."""
        digest = hashlib.sha256(json_sha256(self.labels.classes).encode())
        for name, split in self.labels.splits.items():
            digest.update(json_sha256([name, split.category_ids]).encode())
            split.add_to(digest.update)
        return digest.hexdigest()

    def files(self) -> Iterator[Path]:
        return (Path(s.path) for split in self.labels.splits.values() for s in split.samples)

    def write(self, path: Path) -> None:
        self.labels.write(path)

    def summary(self) -> Summary:
        splits = self.labels.splits
        counts = {name: count_objects(split) for name, split in splits.items()}
        values: dict[str, Value] = {"format": self._format, "classes": len(self.classes)}
        for name, split in splits.items():
            values |= {
                f"{name}_images": len(split.samples),
                f"{name}_objects": counts[name].total(),
            }
        rows: list[dict[str, Value]] = [
            {"class": class_, **{name: count[label] for name, count in counts.items()}}
            for label, class_ in enumerate(self.classes)
        ]
        folder = cache.folder_for(self._folder)
        drawn = {
            "box_sizes": plot_box_sizes(self.classes, splits["train"], folder / "box_sizes.svg"),
            "samples": draw_overview(self.labels, folder / "samples.jpg", self._input_size),
        }
        return Summary(values, {"objects_per_class": rows}, drawn, list(map(str, self.problems)))


CocoRoboflow = ImageDataset  # It reads every format under either name.


def label_facts(labels: LabelledImages) -> dict[str, bool | None]:
    valid = labels.splits.get("valid")
    return {
        "has_masks": any(split.has_masks for split in labels.splits.values()),
        "has_good_parts": any(not s.annotations for s in valid.samples) if valid else None,
    }


class _Checked(Stored):
    key: str
    result: dict[str, Any]


def check(folder: Path, read_options: ReadOptions = ReadOptions()) -> dict[str, Any]:  # noqa: B008 (it is frozen)
    """The result of `coach check`. While no file has been written, it is remembered whole."""
    stamps, path = list_files(folder), cache.folder_for(folder) / "check.json"
    inputs = [
        str(folder),
        signature(stamps),
        read_options.options.model_dump(),
        read_options.input_size,
        read_options.tile_size,
        read_options.max_objects,
        [one.content_key for one in read_options.corrections],
        list(read_options.known_ids.items()),
    ]
    key = json_sha256([*inputs, cache.rules_version()])
    if (kept := _Checked.read_or_none(path)) and kept.key == key:
        return kept.result
    reader = Reader(folder, stamps, read_options)
    result = {
        "ok": not reader.problems.errors,
        "format": reader.format,
        "classes": reader.labels.classes,
        "splits": {
            name: {"images": len(split.samples), "objects": count_objects(split).total()}
            for name, split in reader.labels.splits.items()
        },
        **(label_facts(reader.labels) if reader.format else {"has_masks": None}),
        "problems": [asdict(problem) for problem in reader.problems],
    }
    # A file that could not be opened may open next time, with the same stamp.
    if result["ok"] and cache.are_trustworthy(stamps.values()):
        cache.save(_Checked(key=key, result=result), path)
    return result
