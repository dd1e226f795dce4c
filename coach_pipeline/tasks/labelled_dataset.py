"""Datasets of images that have been read and checked: with boxes, or sorted into folders."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from coach_pipeline.contract.labels import LabelledImages, Sample, Split
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.index import cache
from coach_pipeline.datasets.index.listing import signature
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.reading import Reader, ReadOptions, count_objects
from coach_pipeline.datasets.sorted_reading import ClassReader, GoodPartsReader, SortedReader
from coach_pipeline.reporting.pictures import draw_overview
from coach_pipeline.reporting.plots import figure, panel
from coach_pipeline.reporting.summary import Summary, Value
from coach_runtime.errors import InputError
from coach_runtime.images.drawing import COLOURS
from coach_runtime.storage import json_sha256, write_text
from coach_runtime.stored import Stored

_MAX_DOTS, _MAX_PLOTTED_IMAGES = 1200, 5000


class LabelledDataset:
    """Get one from `validate`. One that is made directly has its errors in `problems`."""

    labels: LabelledImages
    problems: Problems
    format: str | None

    def __init__(self, folder: Path, options: ReadOptions) -> None:
        self._pictures = cache.folder_for(folder)

    @classmethod
    def validate(cls, folder: str | os.PathLike[str], **options: Any) -> Self:
        """Read the labels and every image. Raise DatasetError with all that is wrong.

        The options are coach.yaml's, such as rename, ignore, valid_share and bit_depth.
        """
        return cls.read(Path(folder), ReadOptions(DatasetOptions(**options)))

    @classmethod
    def read(cls, folder: Path, options: ReadOptions) -> Self:
        dataset = cls(folder, options)
        dataset.problems.raise_errors()
        return dataset

    @property
    def classes(self) -> list[str]:
        return list(self.labels.classes)

    def files(self) -> Iterator[Path]:
        return (Path(sample.path) for sample in self._samples())

    def write(self, path: Path) -> None:
        self.labels.write(path)

    def check(self) -> dict[str, Any]:
        """Return the result of `coach check`."""
        return {
            "ok": not self.problems.errors,
            "format": self.format,
            "classes": self.classes,
            "splits": {name: self._counts(split) for name, split in self.labels.splits.items()},
            "counts": {row.pop("class"): row for row in self._per_class()},
            "masks": sum(any(a.mask for a in one.annotations) for one in self._samples()),
            "problems": [asdict(problem) for problem in self.problems],
        }

    def _samples(self) -> Iterator[Sample]:
        return (sample for split in self.labels.splits.values() for sample in split.samples)

    def _counts(self, split: Split) -> dict[str, int]:
        return {"images": len(split.samples)}

    def _summary(self, input_size: int | None) -> Summary:
        values: dict[str, Value] = {"format": self.format, "classes": len(self.classes)}
        for name, split in self.labels.splits.items():
            values |= {f"{name}_{kind}": count for kind, count in self._counts(split).items()}
        sheet = draw_overview(self.labels, self._pictures / "samples.jpg", input_size)
        return Summary(values, {}, {"samples": sheet}, list(map(str, self.problems)))

    def _per_class(self) -> list[dict[str, Value]]:
        counts = {name: count_objects(split) for name, split in self.labels.splits.items()}
        return [
            {"class": class_, **{name: count[label] for name, count in counts.items()}}
            for label, class_ in enumerate(self.classes)
        ]


class ImageDataset(LabelledDataset):
    """Images with boxes or masks, in any format that coach reads."""

    def __init__(self, folder: Path, options: ReadOptions) -> None:
        super().__init__(folder, options)
        reader = Reader(folder, options.list_files(folder), options)
        self.labels = reader.labels
        self.problems = reader.problems
        self.format = reader.format
        self._input_size = options.stretched_size

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels' files and the labels, wherever they lie and whenever touched."""
        digest = hashlib.sha256(json_sha256(self.labels.classes).encode())
        for name, split in self.labels.splits.items():
            digest.update(json_sha256([name, split.category_ids]).encode())
            split.add_to(digest.update)
        return digest.hexdigest()

    def summary(self) -> Summary:
        summary = self._summary(self._input_size)
        summary.tables["objects_per_class"] = self._per_class()
        summary.pictures["box_sizes"] = path = self._pictures / "box_sizes.svg"
        write_text(path, _plot_box_sizes(self.classes, self.labels.splits["train"]))
        return summary

    def check(self) -> dict[str, Any]:
        facts = label_facts(self.labels) if self.format else {"has_masks": None}
        without_objects = sum(not sample.annotations for sample in self._samples())
        return super().check() | facts | {"good_parts": without_objects}

    def _counts(self, split: Split) -> dict[str, int]:
        return super()._counts(split) | {"objects": count_objects(split).total()}


CocoRoboflow = ImageDataset  # It reads every format under either name.


class SortedDataset(LabelledDataset):
    """Images that are sorted into folders."""

    _reader: ClassVar[type[SortedReader]]

    def __init__(self, folder: Path, options: ReadOptions) -> None:
        super().__init__(folder, options)
        reader = self._reader(folder, options.list_files(folder), replace(options, input_size=None))
        self.labels = reader.sorted_images()
        self.problems = reader.problems
        self.format = reader.format
        self._good = reader.good

    @cached_property
    def fingerprint(self) -> str:
        return json_sha256({name: one.fingerprint() for name, one in self.labels.splits.items()})

    def summary(self) -> Summary:
        summary = self._summary(None)
        summary.tables["images_per_class"] = [
            {"class": row["class"], "verdict": "ok" if row["class"] in self._good else "nok"} | row
            for row in self._per_class()
        ]
        return summary

    def check(self) -> dict[str, Any]:
        faulty = [name for name in self.classes if name not in self._good]
        return super().check() | {"good_classes": self._good, "faulty_classes": faulty}


class GoodParts(SortedDataset):
    """A dataset for `Anomaly`."""

    _reader = GoodPartsReader


class ClassFolders(SortedDataset):
    """A dataset for `Classifier`."""

    _reader = ClassReader


def labels_of(dataset: object) -> LabelledImages:
    """Return the dataset's labelled images. Raise InputError for a kind that has none."""
    if not isinstance(dataset, LabelledDataset):
        raise InputError("This model's dataset has no labelled images. Leave out --draw.")
    return dataset.labels


def splits_of(data: object) -> list[Split]:
    """Return a dataset's splits, or the one that is given."""
    return [data] if isinstance(data, Split) else list(labels_of(data).splits.values())


def label_facts(labels: LabelledImages) -> dict[str, bool | None]:
    valid = labels.splits.get("valid")
    return {
        "has_masks": any(split.has_masks for split in labels.splits.values()),
        "has_good_parts": any(not s.annotations for s in valid.samples) if valid else None,
    }


class _Checked(Stored):
    key: str
    result: dict[str, Any]


def check(folder: Path, options: ReadOptions = ReadOptions()) -> dict[str, Any]:  # noqa: B008 (it is frozen)
    """Return `coach check`'s result for a detector. It is kept until a file is written."""
    stamps = options.list_files(folder)
    path = cache.folder_for(folder) / "check.json"
    key = json_sha256(
        [
            [str(folder), signature(stamps), cache.rules_version()],
            options.options.model_dump(),
            [options.input_size, options.tile_size, options.max_objects],
            [one.content_key for one in options.corrections],
            list(options.known_ids.items()),
        ]
    )
    kept = _Checked.read_or_none(path)
    if kept and kept.key == key:
        return kept.result
    result = ImageDataset(folder, options).check()
    # A file that could not be opened may open next time, with the same stamp.
    if result["ok"] and cache.are_trustworthy(stamps.values()):
        cache.save(_Checked(key=key, result=result), path)
    return result


def _plot_box_sizes(classes: Sequence[str], split: Split) -> str:
    dots: dict[str, list[tuple[float, float]]] = {}
    for sample in split.samples[:: math.ceil(len(split.samples) / _MAX_PLOTTED_IMAGES)]:
        for annotation in sample.annotations:
            width, height = annotation.box_xywh[2:]
            shares = (width / sample.width, height / sample.height)
            across, down = (100 * min(max(share, 0), 1) for share in shares)
            dots.setdefault(classes[annotation.label], []).append((across, down))
    commonest = sorted(dots, key=lambda name: -len(dots[name]))[: len(COLOURS)]
    most = _MAX_DOTS // max(len(commonest), 1)
    shown = {name: dots[name][:: math.ceil(len(dots[name]) / most)] for name in commonest}
    return figure([panel("Height", "width, both in % of the image's", shown, as_dots=True)])
