"""Roboflow's COCO export: train/, valid/ and an optional test/, each with its own JSON file."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from coach_pipeline.contract.files import json_sha256
from coach_pipeline.contract.labels import LabelledImages, Split
from coach_pipeline.contract.summary import Summary, Value
from coach_pipeline.datasets.classes import find_classes, own_ids
from coach_pipeline.datasets.coco import CocoFile, read_coco
from coach_pipeline.datasets.problems import Problems
from coach_pipeline.datasets.samples import read_samples
from coach_pipeline.datasets.splits import SPLIT_NAMES

ANNOTATIONS = "_annotations.coco.json"
_LAYOUT = f"coach needs train/ and valid/, each with its images and {ANNOTATIONS}."


@dataclass(frozen=True)
class CocoRoboflow:
    """A dataset that has been read and checked. Get one from `validate`."""

    _labels: LabelledImages
    _problems: Problems

    @classmethod
    def validate(cls, folder: str | os.PathLike[str]) -> Self:
        """Read the annotations and every image. Raises DatasetError with all that is wrong."""
        labels, problems = _read(Path(folder))
        problems.raise_errors()
        return cls(labels, problems)

    @property
    def classes(self) -> list[str]:
        return list(self._labels.classes)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels' files and the labels, wherever they lie and whenever touched."""
        digest = hashlib.sha256(json_sha256(self._labels.classes).encode())
        for name, split in self._labels.splits.items():
            digest.update(json_sha256([name, split.category_ids]).encode())
            split.add_to(digest.update)
        return digest.hexdigest()

    def files(self) -> Iterator[Path]:
        return (Path(s.path) for split in self._labels.splits.values() for s in split.samples)

    def write(self, path: Path) -> None:
        self._labels.write(path)

    def summary(self) -> Summary:
        counts = {name: _count_objects(split) for name, split in self._labels.splits.items()}
        values: dict[str, Value] = {"classes": len(self.classes)}
        for name, split in self._labels.splits.items():
            values |= {
                f"{name}_images": len(split.samples),
                f"{name}_objects": counts[name].total(),
            }
        rows: list[dict[str, Value]] = [
            {"class": class_, **{name: count[label] for name, count in counts.items()}}
            for label, class_ in enumerate(self.classes)
        ]
        return Summary(values, {"objects_per_class": rows}, warnings=list(map(str, self._problems)))


def check(folder: Path) -> dict[str, Any]:
    """The result of `coach check`."""
    labels, problems = _read(folder)
    return {
        "ok": not problems.errors,
        "format": "coco",
        "classes": labels.classes,
        "splits": {
            name: {"images": len(split.samples), "objects": _count_objects(split).total()}
            for name, split in labels.splits.items()
        },
        "problems": [asdict(problem) for problem in problems],
    }


def _count_objects(split: Split) -> Counter[int]:
    return Counter(a.label for sample in split.samples for a in sample.annotations)


def _read(folder: Path) -> tuple[LabelledImages, Problems]:
    problems = Problems()
    paths = _find_splits(folder, problems)
    files: dict[Path, CocoFile] = {
        path: coco for path in paths.values() if (coco := read_coco(path, problems))
    }
    classes = find_classes(files)
    splits = {
        name: Split(
            category_ids=own_ids(files[path], classes, path, problems),
            samples=read_samples(files[path], classes, path, problems),
        )
        for name, path in paths.items()
        if path in files
    }
    labels = LabelledImages(classes=classes, splits=splits)
    if not problems.errors:
        _check_splits(labels, paths, problems)
    return labels, problems


def _find_splits(folder: Path, problems: Problems) -> dict[str, Path]:
    try:
        children = sorted(child for child in folder.iterdir() if child.is_dir())
    except OSError as error:
        problems.error("missing-dataset", folder, f"{error.strerror}. Give a folder: {_LAYOUT}")
        return {}
    paths = {}
    for split, names in SPLIT_NAMES.items():
        found = [child for name in names for child in children if child.name.lower() == name]
        if annotated := [child / ANNOTATIONS for child in found if (child / ANNOTATIONS).is_file()]:
            paths[split] = annotated[0]
        elif split != "test":
            missing = found[0] / ANNOTATIONS if found else folder / split
            problems.error("missing-split", missing, f"The {split} split is missing. {_LAYOUT}")
        elif found:
            problems.warn(
                "unlabelled-test", found[0], f"It has no {ANNOTATIONS}, so it is not used."
            )
    return paths


def _check_splits(labels: LabelledImages, paths: dict[str, Path], problems: Problems) -> None:
    train, valid = labels.splits["train"], labels.splits["valid"]
    for name, split in (("train", train), ("valid", valid)):
        counts = _count_objects(split)
        absent = [class_ for label, class_ in enumerate(labels.classes) if not counts[label]]
        if not counts:
            problems.error(
                "no-objects", paths[name], "It labels no objects. Label some and export again."
            )
        elif absent:
            effect = "learnt" if name == "train" else "scored"
            problems.warn(
                "class-without-objects",
                paths[name],
                f"Nothing is labelled {', '.join(absent)}, so that cannot be {effect}. Add "
                "examples or remove the class.",
            )
    trained_on = {sample.sha256 for sample in train.samples}
    if leaked := [sample.file_name for sample in valid.samples if sample.sha256 in trained_on]:
        problems.warn(
            "image-in-two-splits",
            paths["valid"],
            f"{len(leaked)} image(s) are also in train, such as {leaked[0]}, so scores will be too "
            "high. Remove them from one split.",
        )
