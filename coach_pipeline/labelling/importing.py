"""`coach labels add`: checks corrections against their dataset, and keeps them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from coach_pipeline.contract.events import ignore
from coach_pipeline.contract.labels import Annotation, LabelledImages, Sample, SortedImages
from coach_pipeline.datasets.corrections import LabelSet
from coach_pipeline.datasets.formats.parts import class_name
from coach_pipeline.datasets.index.names import is_faulty_name, is_good_name
from coach_pipeline.datasets.index.tree import folded, name_of, read_plain_file
from coach_pipeline.datasets.merging import class_for, corrected_id
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.reading import ReadOptions
from coach_pipeline.labelling import pool
from coach_pipeline.labelling.exports import Export, images_beside, read_export
from coach_pipeline.outputs import MODEL_LABELLED
from coach_pipeline.stages.project import Project
from coach_pipeline.tasks.detection.dataset import ImageDataset
from coach_pipeline.tasks.inspection.dataset import GoodParts, SortedDataset
from coach_runtime.errors import DatasetError, InputError, unknown_name
from coach_runtime.images.decoding import IMAGE_SUFFIXES
from coach_runtime.storage import file_sha256

_UNCHANGED = "Nothing has changed."
_NAMED = 5  # Images, in one message.


@dataclass(frozen=True)
class Added:
    number: int
    images: int
    objects: int
    warnings: list[str]


def add_export(project: Project, path: Path, new_classes: Collection[str] = ()) -> Added:
    project.explains_choice = False
    if not isinstance(dataset := project.dataset, ImageDataset | SortedDataset):
        raise InputError(f"{project.name} is no dataset of images, so it takes no corrections.")
    own = dataset.labels
    options = DatasetOptions(bit_depth=project.settings.bit_depth or _deep_bits(own))
    how = ReadOptions(options, report=project.emit, is_for_training=False)
    with TemporaryDirectory() as scratch:
        export = read_export(path, _known_images(project, own, path), Path(scratch), how)
        new = [*map(_checked_name, new_classes)]
        fitting = _Fitting(own, project.settings, new, path, isinstance(dataset, GoodParts))
        labels = fitting.fit(export)
        warnings = [*export.warnings, *fitting.warnings]
        if copies := _unused_rows(project, labels, path):
            names = _some([labels.samples[row] for row in copies])
            warnings.append(f"Left out, as valid or test has them or their like: {names}.")
            labels = labels.without(copies)
        if not labels.samples:
            raise InputError(" ".join([f"{path} has no image to train on.", *warnings, _UNCHANGED]))
        if _is_model_labelled(path):
            warnings.append(
                f"{path} is still marked as model-labelled. If it is uncorrected, withdraw it."
            )
        number = project.home.labels(project.name).add(labels)
    objects = sum(len(sample.annotations) for sample in labels.samples)
    return Added(number, len(labels.samples), objects, warnings)


def _unused_rows(project: Project, labels: LabelSet, path: Path) -> list[int]:
    """Read the dataset as it would be with `labels`, and return the rows that it leaves out."""
    options = project.reading()
    options = replace(options, corrections=[*options.corrections, labels], report=ignore)
    task = project.recipe.task
    try:
        splits = task.labelled_images(task.read_dataset(project.folder, options)).splits
    except DatasetError as error:
        raise InputError(
            f"With {path}, {project.name} could not be trained. {error}\n{_UNCHANGED}"
        ) from error
    used = {sample.id for split in splits.values() for sample in split.samples}
    return [row for row, sample in enumerate(labels.samples) if corrected_id(sample) not in used]


def _checked_name(name: str) -> str:
    try:
        return class_name(name)
    except ValueError as error:
        raise InputError(f"--new-class: {error}. {_UNCHANGED}") from None


def _deep_bits(own: LabelledImages) -> int | None:
    return max(filter(None, (s.bit_depth for s in own.splits["train"].samples)), default=None)


def _some(samples: Sequence[Sample]) -> str:
    more = f" and {len(samples) - _NAMED} more" * (len(samples) > _NAMED)
    return ", ".join(sample.file_name for sample in samples[:_NAMED]) + more


def _is_model_labelled(path: Path) -> bool:
    files = path.glob("*.coco.json") if path.is_dir() else [path]
    return any(MODEL_LABELLED.encode() in read_plain_file(file, 1000) for file in files)


def _known_images(project: Project, own: LabelledImages, export: Path) -> dict[str, Path]:
    """Copies of one image under one name count once."""
    batches = project.home.batches(project.name).glob("[0-9]*/*/*")
    line = [*pool.marked_images(project), *pool.line_images(project)]
    found = {f"review/{p.parts[-3]}/{p.name}": p for p in batches if p.suffix in IMAGE_SUFFIXES}
    found |= {f"line/{path.name}": path for path in line}
    found |= {f"new/{name}": path for name, path in pool.unlabelled_images(project).items()}
    for split, labelled in own.splits.items():
        for row, sample in enumerate(labelled.samples):
            name = name_of(sample.file_name.replace("\\", "/"))
            name = name if Path(name).suffix else Path(sample.path).name
            key = f"dataset's {split}/{name}"
            found[f"dataset's {split}/{row}/{name}" if key in found else key] = Path(sample.path)
    by_name = dict[str, list[str]]()
    for key in found:
        by_name.setdefault(folded(name_of(key)), []).append(key)
    for keys in (keys for keys in by_name.values() if len(keys) > 1):
        firsts = {file_sha256(found[key]): key for key in reversed(keys)}
        for key in set(keys) - set(firsts.values()):
            del found[key]
    beside = images_beside(export).items()
    return found | {f"beside/{name}": path for name, path in beside if folded(name) not in by_name}


class _Fitting:
    """Gives an export the dataset's own classes, and its kind of labels."""

    def __init__(
        self,
        own: LabelledImages,
        options: DatasetOptions,
        new: Sequence[str],
        path: Path,
        is_for_anomaly: bool,
    ) -> None:
        self._classes = list(dict.fromkeys([*own.classes, *new]))
        self._options = options
        self._path = path
        self._is_sorted = isinstance(own, SortedImages)
        self._is_for_anomaly = is_for_anomaly
        self._good = [name for name in self._classes if is_good_name(name, options.good_classes)]
        self.warnings = list[str]()

    def fit(self, export: Export) -> LabelSet:
        labels, samples, unused = export.labels, [], list[int]()
        for row, sample in enumerate(labels.samples):
            named = [(labels.classes[a.label], a) for a in sample.annotations]
            if export.is_sorted and is_good_name(named[0][0], self._options.good_classes):
                named = named if self._is_sorted and named[0][0] in self._classes else []
            if export.is_sorted and named and not self._is_sorted:
                raise InputError(
                    f"{self._path} only sorts {sample.file_name} into a folder, and this dataset "
                    f"needs outlines. Export them, as COCO for example. {_UNCHANGED}"
                )
            annotations = (self._whole if self._is_sorted else self._objects)(sample, named)
            unused += [row] * (annotations is None)
            samples.append(replace(sample, annotations=annotations or ()))
        if unused:
            names = _some([samples[row] for row in unused])
            self.warnings.append(f"Left out, as their class is ignored: {names}.")
        fitted = labels.model_copy(update={"classes": self._classes, "samples": samples})
        fitted = fitted.without(unused)
        if self._is_sorted:
            self._refuse_two_classes(fitted.samples)
        return fitted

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
                f"{', '.join(self._classes)}. Put it in that class's folder. {_UNCHANGED}"
            )
        label = next(iter(labels - {None}), None)
        if label is None:
            return None
        return (Annotation(label, (0, 0, sample.width, sample.height)),)

    def _class_meant(self, name: str) -> str:
        """Return the class for a name such as `nok`, which says only that a part is faulty."""
        if not is_faulty_name(name) or class_for(name, self._classes, self._options) != name:
            return name
        faulty = [class_ for class_ in self._classes if class_ not in self._good]
        if not self._is_for_anomaly:
            return faulty[0] if len(faulty) == 1 else name
        # Its defect may be of a kind that the dataset has never seen.
        if name in self._classes:
            return name
        if known := next(filter(is_faulty_name, faulty), None):
            return known
        self._classes.append(name)
        return name

    def _label(self, name: str, sample: Sample) -> int | None:
        if (final := class_for(name, self._classes, self._options)) is None:
            return None
        if final not in self._classes:
            raise InputError(
                f"In {self._path}, {sample.file_name}: "
                f"{unknown_name('class', name, self._classes)} "
                f"If it is new, give it with --new-class. {_UNCHANGED}"
            )
        return self._classes.index(final)
