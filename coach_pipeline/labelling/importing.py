"""`coach labels add`: reads a labelling tool's export, checks it against its dataset, keeps it."""

import os
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from tempfile import TemporaryDirectory

from coach_pipeline.contract.events import ignore
from coach_pipeline.contract.labels import Annotation, LabelledImages, Sample
from coach_pipeline.datasets.checks.problems import Problem, Problems
from coach_pipeline.datasets.corrections import class_for, corrected_id
from coach_pipeline.datasets.formats import folders
from coach_pipeline.datasets.formats.detect import find_format, read_parts
from coach_pipeline.datasets.formats.image_labels import ImageLabels
from coach_pipeline.datasets.formats.parts import Entry, Part, entries_of
from coach_pipeline.datasets.index import cache
from coach_pipeline.datasets.index.archives import is_archive, unpack
from coach_pipeline.datasets.index.listing import list_files, stamp_of
from coach_pipeline.datasets.index.names import is_faulty_name, split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    group_by,
    label_stem,
    name_of,
    stem_of,
)
from coach_pipeline.datasets.label_sets import LabelSet
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.reading import Reader, ReadOptions
from coach_pipeline.datasets.text import class_name
from coach_pipeline.labelling.batches import ORIGINALS, by_copy_name, unlabelled_images
from coach_pipeline.outputs import is_model_labelled
from coach_pipeline.stages.project import Project
from coach_pipeline.tasks.labelled_dataset import (
    GoodParts,
    LabelledDataset,
    SortedDataset,
    labels_of,
)
from coach_runtime.errors import DatasetError, InputError, unknown_name
from coach_runtime.images.decoding import IMAGE_SUFFIXES
from coach_runtime.station.log.history import kept_images
from coach_runtime.station.marks import Marks
from coach_runtime.storage import file_sha256

_UNCHANGED = "Nothing has changed."
_NAMED = 5  # Images, in one message.
_KNOWN = "known images"  # The folder of links, for formats that list their images.
_LISTING_FORMATS = ("coco", "cvat")
_UNKNOWN_IMAGE = (
    "coach looks for an image in the export, its review batches, the server's log, unlabeled/ and "
    "the dataset."
)


@dataclass(frozen=True)
class Added:
    number: int
    images: int
    objects: int
    warnings: list[str]


def add_export(project: Project, path: Path, new_classes: Collection[str] = ()) -> Added:
    project.explains_choice = False
    dataset = project.dataset
    if not isinstance(dataset, LabelledDataset):
        raise InputError(f"{project.name} is no dataset of images, so it takes no corrections.")
    own = dataset.labels
    options = DatasetOptions(bit_depth=project.settings.bit_depth or _deep_bits(own))
    how = ReadOptions(options, report=project.emit, is_for_training=False)
    with TemporaryDirectory() as scratch:
        known = _known_images(project, own, path)
        in_batches = project.home.batches(project.name).glob(f"[0-9]*/{ORIGINALS}/*")
        originals = by_copy_name(in_batches)
        export, warnings = _read_export(path, known, originals, Path(scratch), how)
        fitting = _Fitting(project, dataset, new_classes, path)
        samples = fitting.fit(export)
        if fitting.ignored:
            warnings.append(f"Left out, as their class is ignored: {_some(fitting.ignored)}.")
        used = _used_ids(project, _label_set(path, fitting.classes, samples, export), path)
        if copies := [sample for sample in samples if corrected_id(sample) not in used]:
            warnings.append(f"Left out, as valid or test has them or their like: {_some(copies)}.")
            samples = [sample for sample in samples if corrected_id(sample) in used]
        if not samples:
            raise InputError(" ".join([f"{path} has no image to train on.", *warnings, _UNCHANGED]))
        files = path.glob("*.coco.json") if path.is_dir() else [path]
        if any(is_model_labelled(file) for file in files if file.is_file()):
            warnings.append(
                f"{path} is still marked as model-labelled. If it is uncorrected, withdraw it."
            )
        labels = _label_set(path, fitting.classes, samples, export)
        number = project.home.labels(project.name).add(labels)
    objects = sum(len(sample.annotations) for sample in samples)
    return Added(number, len(samples), objects, warnings)


def _label_set(path: Path, classes: list[str], samples: list[Sample], export: Reader) -> LabelSet:
    source = os.path.abspath(path).encode(errors="backslashreplace").decode()  # noqa: PTH100
    hashes = [export.hashes[sample.sha256] for sample in samples]
    return LabelSet(source=source, classes=classes, samples=samples, hashes=hashes)


def _used_ids(project: Project, labels: LabelSet, path: Path) -> set[object]:
    """Read the dataset as it would be with `labels`, and return the ids of its images."""
    options = project.reading()
    options = replace(options, corrections=[*options.corrections, labels], report=ignore)
    task = project.recipe.task
    try:
        splits = labels_of(task.read_dataset(project.folder, options)).splits
    except DatasetError as error:
        raise InputError(
            f"With {path}, {project.name} could not be trained. {error}\n{_UNCHANGED}"
        ) from error
    return {sample.id for split in splits.values() for sample in split.samples}


def _checked_name(name: str) -> str:
    try:
        return class_name(name)
    except ValueError as error:
        raise InputError(f"--new-class: {error}. {_UNCHANGED}") from None


def _deep_bits(own: LabelledImages) -> int | None:
    return max(filter(None, (s.bit_depth for s in own.splits["train"].samples)), default=None)


def _some(samples: Sequence[Sample]) -> str:
    more = f" and {len(samples) - _NAMED} more" if len(samples) > _NAMED else ""
    return ", ".join(sample.file_name for sample in samples[:_NAMED]) + more


def _known_images(project: Project, own: LabelledImages, export: Path) -> dict[str, Path]:
    """Return the images that an export may name. Copies under one name count once."""
    batches = project.home.batches(project.name).glob("[0-9]*/[!.]*/*")
    log = project.home.inspections(project.name)
    line = [mark.image for mark in Marks(log).all()]
    line += [
        one for log in project.home.logs(project.name) for one in kept_images(log, project.name)
    ]
    found = {f"review/{p.parts[-3]}/{p.name}": p for p in batches if p.suffix in IMAGE_SUFFIXES}
    found |= {f"line/{path.parents[1].name}/{path.name}": path for path in line}
    found |= {f"new/{name}": path for name, path in unlabelled_images(project).items()}
    for split, labelled in own.splits.items():
        for row, sample in enumerate(labelled.samples):
            name = name_of(sample.file_name.replace("\\", "/"))
            name = name if Path(name).suffix else Path(sample.path).name
            key = f"dataset's {split}/{name}"
            found[f"dataset's {split}/{row}/{name}" if key in found else key] = Path(sample.path)
    by_name = group_by(found, lambda key: folded(name_of(key)))
    for keys in (keys for keys in by_name.values() if len(keys) > 1):
        firsts = {file_sha256(found[key]): key for key in reversed(keys)}
        for key in set(keys) - set(firsts.values()):
            del found[key]
    beside = _images_beside(export).items()
    return found | {f"beside/{name}": path for name, path in beside if folded(name) not in by_name}


class _Fitting:
    """Gives an export the dataset's own classes, and its kind of labels."""

    def __init__(
        self, project: Project, dataset: LabelledDataset, new_classes: Iterable[str], path: Path
    ) -> None:
        self.classes = list(dict.fromkeys([*dataset.classes, *map(_checked_name, new_classes)]))
        self.ignored = list[Sample]()  # Left out, as their class is.
        self._options = project.settings
        self._path = path
        self._is_sorted = isinstance(dataset, SortedDataset)
        self._is_for_anomaly = isinstance(dataset, GoodParts)
        self._good = [c for c in self.classes if self._options.is_good(c)]

    def fit(self, export: Reader) -> list[Sample]:
        """Return the export's images, with labels that are places in `classes`."""
        has_folders = export.is_sorted
        samples = []
        for sample in (s for split in export.labels.splits.values() for s in split.samples):
            named = [(export.labels.classes[a.label], a) for a in sample.annotations]
            if has_folders and self._options.is_good(named[0][0]):
                named = named if self._is_sorted and named[0][0] in self.classes else []
            if has_folders and named and not self._is_sorted:
                raise InputError(
                    f"{self._path} only sorts {sample.file_name} into a folder, and this dataset "
                    f"needs outlines. Export them, as COCO for example. {_UNCHANGED}"
                )
            annotations = (self._whole if self._is_sorted else self._objects)(sample, named)
            if annotations is None:
                self.ignored.append(sample)
            else:
                samples.append(replace(sample, annotations=annotations))
        if self._is_sorted:
            self._refuse_two_classes(samples)
        return samples

    def _refuse_two_classes(self, samples: Sequence[Sample]) -> None:
        """Raise InputError if an image was copied to its right folder, and not moved."""
        firsts = dict[str, Sample]()
        for sample in samples:
            first = firsts.setdefault(sample.sha256, sample)
            if first.annotations != sample.annotations:
                raise InputError(
                    f"In {self._path}, {first.file_name} and {sample.file_name} are one image in "
                    f"two classes. Remove the wrong one. {_UNCHANGED}"
                )

    def _objects(
        self, sample: Sample, named: Sequence[tuple[str, Annotation]]
    ) -> tuple[Annotation, ...]:
        labels = ((self._label(name, sample), annotation) for name, annotation in named)
        return tuple(replace(a, label=label) for label, a in labels if label is not None)

    def _whole(
        self, sample: Sample, named: Sequence[tuple[str, Annotation]]
    ) -> tuple[Annotation, ...] | None:
        """Return the image's one class, or None if that is ignored. With no object, it is good."""
        names = {self._class_meant(name) for name, _ in named}
        labels = {self._label(name, sample) for name in names or self._good}
        if len(labels - {None}) > 1 or not labels:
            raise InputError(
                f"In {self._path}, {sample.file_name} does not have exactly one of the classes "
                f"{', '.join(self.classes)}. Put it in that class's folder. {_UNCHANGED}"
            )
        label = next(iter(labels - {None}), None)
        if label is None:
            return None
        return (Annotation(label, (0, 0, sample.width, sample.height)),)

    def _class_meant(self, name: str) -> str:
        """Return the class for a name such as `nok`, which says only that a part is faulty."""
        if name in self.classes or class_for(name, self.classes, self._options) != name:
            return name
        faulty = [class_ for class_ in self.classes if class_ not in self._good]
        if not self._is_for_anomaly:
            return faulty[0] if len(faulty) == 1 and is_faulty_name(name) else name
        # Its defect may be of a kind that the dataset has never seen.
        if is_faulty_name(name) and (known := next(filter(is_faulty_name, faulty), None)):
            return known
        is_misspelt = get_close_matches(name.lower(), [one.lower() for one in self._good])
        if is_faulty_name(name) or not is_misspelt:
            self.classes.append(_checked_name(name))
        return name

    def _label(self, name: str, sample: Sample) -> int | None:
        final = class_for(name, self.classes, self._options)
        if final is None:
            return None
        if final not in self.classes:
            raise InputError(
                f"In {self._path}, {sample.file_name}: "
                f"{unknown_name('class', name, self.classes)} "
                f"If it is new, give it with --new-class. {_UNCHANGED}"
            )
        return self.classes.index(final)


class _ExportReader(Reader):
    """Whatever splits it has, it is all for train."""

    def __init__(self, root: Path, files: Iterable[str], how: ReadOptions, name: str) -> None:
        self._name = name  # Its own folder may be the one class's.
        super().__init__(root, {file: stamp_of(root / file) for file in files}, how)

    def _read_parts(self) -> tuple[str | None, list[Part]]:
        name, parts, self.is_sorted = _read_parts(self._tree, self._name)
        return name, [replace(part, split="train") for part in parts]


def _read_parts(tree: Tree, own_name: str) -> tuple[str | None, list[Part], bool]:
    """Return an export's format and labels, and whether those are classes of whole images."""
    options = DatasetOptions()
    seen = None if find_format(tree) else ImageLabels(tree.silent(), options)
    if seen and seen.has_class_rows:
        labels = ImageLabels(tree, options)
        return labels.format, folders.read(tree, labels, options), True
    if not seen or seen.has_regions or not tree.images or _has_other_labels(tree):
        return *read_parts(tree, options), False
    images = [
        folders.Sorted(Entry(image, image, image, image), _class_of(image, own_name))
        for image in tree.images
    ]
    return "folders", folders.as_parts(tree, images, set()), True


def _class_of(image: str, own_name: str) -> str:
    steps = [own_name, *filter(None, folder_of(image).split("/"))]
    return next((step for step in reversed(steps) if not split_of_folder(step)), steps[-1])


def _has_other_labels(tree: Tree) -> bool:
    return any(name_of(file) != "batch.json" for file in tree.ending_in(".json", ".xml", ".csv"))


def _read_export(
    export: Path,
    known: Mapping[str, Path],
    originals: Mapping[str, Path],
    scratch: Path,
    how: ReadOptions,
) -> tuple[Reader, list[str]]:
    """Read an export, and return it with its warnings. Its images last as long as `scratch`.

    `known` has the images that it may name, under paths that say whose. `originals` has the files
    that are trained on in place of a batch's converted copies, by the copies' names.
    """
    own, known = (
        {key: originals.get(name_of(key), path) for key, path in files.items()}
        for files in (_own_files(export, scratch), known)
    )
    root = scratch / "export"
    _link(root, own)
    tree = _tree(root)
    found = find_format(tree)
    if found[0] in _LISTING_FORMATS if found else tree.ending_in(".csv", ".tsv"):
        names = {name_of(image).casefold() for image in tree.images}
        missing = {n: path for n, path in known.items() if name_of(n).casefold() not in names}
        _link(root / _KNOWN, missing)
        tree = _tree(root)
        used = _named_files(_read_parts(tree, "")[1])
        is_whole = not tree.problems.errors  # If not, reading it again must meet the same errors.
        wanted = [file for file in tree.stamps if file in own or file in used or not is_whole]
    else:
        _link(root, _beside_their_labels(tree, known, export))
        wanted = list(_tree(root).stamps)
    reader = _ExportReader(root, wanted, how, export.resolve().stem)
    shutil.rmtree(cache.folder_for(root), ignore_errors=True)

    def said(problem: Problem) -> str:
        hint = f" {_UNKNOWN_IMAGE}" if problem.code == "missing-image" else ""
        place = export if export.is_dir() or is_archive(export) else export.parent
        return str(problem).replace(str(root), str(place)) + hint

    if errors := reader.problems.errors:
        more = [f"There are {len(errors) - 10} more errors."] if len(errors) > 10 else []
        raise InputError("\n".join([*map(said, errors[:10]), *more, _UNCHANGED]))
    return reader, list(map(said, reader.problems))


def _named_files(parts: list[Part]) -> set[str]:
    return {file for entry in entries_of(parts) for file in (entry.file, entry.origin)}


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


def _images_beside(export: Path) -> dict[str, Path]:
    """Return the images near a label file that is given alone."""
    places = (export.parent, export.parent / "images", export.parent.parent / "images")
    found = (path for place in places if export.is_file() for path in place.glob("*"))
    return {path.name: path for path in found if path.suffix.lower() in IMAGE_SUFFIXES}


def _link(folder: Path, files: Mapping[str, Path]) -> None:
    folder.mkdir(exist_ok=True)
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).symlink_to(path.absolute())


def _beside_their_labels(tree: Tree, known: Mapping[str, Path], export: Path) -> dict[str, Path]:
    """Place known images where a format with a label file for each image expects them."""
    present = set(map(stem_of, tree.images))
    by_stem = group_by(known, stem_of)
    links = {}
    for file in tree.ending_in(".txt", ".xml", ".json"):
        paths = [known[name] for name in by_stem.get(label_stem(file), ())]
        if label_stem(file) in present or not paths:
            continue
        if len(paths) > 1:
            raise InputError(
                f"{export}: {file} could label {paths[0]} or {paths[1]}. Export the images too. "
                "Nothing has changed."
            )
        steps = ["images" if step == "labels" else step for step in folder_of(file).split("/")]
        links[Path(*steps, name_of(by_stem[label_stem(file)][0])).as_posix()] = paths[0]
    return links
