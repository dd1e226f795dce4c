"""Reads a labelling tool's export, which may hold its images or only name them."""

import base64
import os
import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from coach_pipeline.datasets.checks.problems import Problem, Problems
from coach_pipeline.datasets.corrections import LabelSet
from coach_pipeline.datasets.formats import folders
from coach_pipeline.datasets.formats.detect import find_format, read_parts
from coach_pipeline.datasets.formats.parts import Part, labelled_files
from coach_pipeline.datasets.index import cache
from coach_pipeline.datasets.index.archives import is_archive, unpack
from coach_pipeline.datasets.index.listing import list_files, stamp_of
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of, name_of, stem_of
from coach_pipeline.datasets.reading import Reader, ReadOptions
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import IMAGE_SUFFIXES

_KNOWN = "known images"  # The folder of links, for formats that list their images.
_LISTING_FORMATS = ("coco", "cvat")
_UNKNOWN_IMAGE = (
    "coach looks for an image in the export, its review batches, the server's log, unlabeled/ and "
    "the dataset."
)


@dataclass(frozen=True)
class Export:
    labels: LabelSet  # Its images last as long as the scratch folder.
    is_sorted: bool  # Each image has one annotation, which is its folder.
    warnings: list[str]


class _ExportReader(Reader):
    """Whatever splits it has, it is all for train."""

    def __init__(self, root: Path, files: Iterable[str], how: ReadOptions, name: str) -> None:
        self._name = name  # Its own folder may be the one class's.
        super().__init__(root, {file: stamp_of(root / file) for file in files}, how)

    def _read_parts(self) -> tuple[str | None, list[Part]]:
        tree = self._tree
        if find_format(tree) or not tree.images or _has_other_labels(tree):
            name, parts = read_parts(tree)
        else:
            names = {folder: self._class_of(folder) for folder in map(folder_of, tree.images)}
            name, parts = "folders", folders.parts_of(tree, names)
        return name, [replace(part, split="train") for part in parts]

    def _class_of(self, folder: str) -> str:
        steps = [self._name, *filter(None, folder.split("/"))]
        return next((step for step in reversed(steps) if not split_of_folder(step)), steps[-1])


def _has_other_labels(tree: Tree) -> bool:
    return any(name_of(file) != "batch.json" for file in tree.ending_in(".json", ".xml", ".csv"))


def read_export(export: Path, known: Mapping[str, Path], scratch: Path, how: ReadOptions) -> Export:
    """`known` has the images that it may name, each under a path that says where it is from."""
    own = _own_files(export, scratch)
    root = scratch / "export"
    _link(root, own)
    tree = _tree(root)
    if (found := find_format(tree)) and found[0] in _LISTING_FORMATS:
        names = {name_of(image).casefold() for image in tree.images}
        missing = {n: path for n, path in known.items() if name_of(n).casefold() not in names}
        _link(root / _KNOWN, missing)
        used = labelled_files(read_parts(tree := _tree(root))[1])
        is_whole = not tree.problems.errors  # If not, reading it again must meet the same errors.
        wanted = [file for file in tree.stamps if file in own or file in used or not is_whole]
    else:
        _link(root, _beside_their_labels(tree, known, export))
        wanted = list(_tree(root).stamps)
    reader = _ExportReader(root, wanted, how, export.resolve().stem)
    shutil.rmtree(cache.folder_for(root), ignore_errors=True)

    def said(problem: Problem) -> str:
        hint = f" {_UNKNOWN_IMAGE}" * (problem.code == "missing-image")
        place = export if export.is_dir() or is_archive(export) else export.parent
        return str(problem).replace(str(root), str(place)) + hint

    if errors := reader.problems.errors:
        more = [f"There are {len(errors) - 10} more errors."] * (len(errors) > 10)
        raise InputError("\n".join([*map(said, errors[:10]), *more, "Nothing has changed."]))
    samples = [sample for split in reader.labels.splits.values() for sample in split.samples]
    labels = LabelSet(
        source=os.path.abspath(export).encode(errors="backslashreplace").decode(),  # noqa: PTH100
        classes=reader.labels.classes,
        samples=samples,
        hashes=[base64.b64encode(reader.hashes[sample.sha256]).decode() for sample in samples],
    )
    return Export(labels, reader.format == "folders", list(map(said, reader.problems)))


def _tree(root: Path) -> Tree:
    return Tree(root, list_files(root), Problems())


def _own_files(export: Path, scratch: Path) -> dict[str, Path]:
    if is_archive(export):
        export = unpack(export, scratch / "unpacked")
    if export.is_dir():
        return {name: export / name for name in list_files(export) if not name.endswith("/")}
    if not export.is_file():
        raise InputError(f"{export} does not exist. Give an export's folder, zip or label file.")
    return {export.name: export}


def images_beside(export: Path) -> dict[str, Path]:
    """A label file that is given alone may have its images there."""
    places = (export.parent, export.parent / "images", export.parent.parent / "images")
    found = (path for place in places if export.is_file() for path in place.glob("*"))
    return {path.name: path for path in found if path.suffix.lower() in IMAGE_SUFFIXES}


def _link(folder: Path, files: Mapping[str, Path]) -> None:
    folder.mkdir(exist_ok=True)
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path.absolute())


def _beside_their_labels(tree: Tree, known: Mapping[str, Path], export: Path) -> dict[str, Path]:
    """For formats with a label file for each image, where such a format expects the image."""
    by_stem, present, links = dict[str, list[Path]](), set(map(stem_of, tree.images)), {}
    for name, path in known.items():
        by_stem.setdefault(stem_of(name), []).append(path)
    for file in tree.ending_in(".txt", ".xml", ".json"):
        if stem_of(file) in present or not (paths := by_stem.get(stem_of(file))):
            continue
        if len(paths) > 1:
            raise InputError(
                f"{export}: {file} could label {paths[0]} or {paths[1]}. Export the images too. "
                "Nothing has changed."
            )
        steps = ["images" if step == "labels" else step for step in folder_of(file).split("/")]
        links[Path(*steps, paths[0].name).as_posix()] = paths[0]
    return links
