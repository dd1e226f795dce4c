"""Label sets: labels that are kept in the home's `labels/NAME/`, as a dataset never changes."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from coach_pipeline.accounts import user_name
from coach_pipeline.contract.labels import Sample
from coach_pipeline.locks import holding
from coach_runtime.errors import DamagedFile, InputError
from coach_runtime.storage import (
    PARTIAL_SUFFIX,
    atomically,
    flush,
    json_sha256,
    read_bytes,
    remove,
)
from coach_runtime.stored import Stored

Labeller = Literal["person", "model"]


class Action(BaseModel):
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    user: str = Field(default_factory=user_name)


class Marking(BaseModel):
    """The operator's mark that a label was made from."""

    id: str
    by: str
    time: datetime | None


class Answer(BaseModel):
    """What `coach sort` knows of a photo beside its labels.

    Those are its outlines, or else one box over all of it, with its class.
    """

    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    is_left_out: bool = False  # It has no labels, and is not trained on.
    is_outline_rejected: bool = False
    # If it was the most unusual photo with no answer, how many the whole pile had.
    pile_size: int | None = None


@dataclass(frozen=True)
class ImageRecord:
    """All that one set says of one image."""

    label_set: "LabelSet"
    sample: Sample
    names: tuple[str, ...]  # The class of each of the sample's annotations.
    look: str  # The perceptual hash.
    answer: Answer | None = None
    marking: Marking | None = None

    @property
    def is_left_out(self) -> bool:
        return bool(self.answer and self.answer.is_left_out)

    @property
    def has_only_class(self) -> bool:
        """Whether its one label is a box over the whole image."""
        whole = 0, 0, self.sample.width, self.sample.height
        return [(a.box_xywh, a.mask) for a in self.sample.annotations] == [(whole, None)]

    @property
    def has_outlines(self) -> bool:
        return bool(self.names) and not self.has_only_class

    @property
    def is_outline_rejected(self) -> bool:
        return bool(self.answer and self.answer.is_outline_rejected)

    @property
    def time(self) -> datetime:
        return self.answer.time if self.answer else self.label_set.added.time


class LabelSet(Stored):
    """`N.json`: one import, or one person's answers. An image's labels replace its earlier ones."""

    format_version: int = 3
    number: int = 0
    source: str
    classes: list[str]
    samples: list[Sample]  # In the file, a path is a name in images/.
    hashes: list[str]  # Perceptual, in base64, to find copies of held-out images by.
    added: Action = Field(default_factory=Action)
    withdrawn: Action | None = None
    marks: dict[str, Marking] = Field(default_factory=dict)  # By SHA-256. Version 1 has none.
    # Only `coach sort` sets the rest, since version 3.
    answers: dict[str, Answer] = Field(default_factory=dict)  # By SHA-256.
    labelled_by: Labeller | None = None
    is_open: bool = False  # It still takes answers, and starts no run.
    # Its images are the dataset's own, which have no other labels. They are not copied.
    labels_dataset: bool = False

    def records(self) -> dict[str, ImageRecord]:
        """Return each image's record, by its SHA-256."""
        records = {}
        for sample, look in zip(self.samples, self.hashes, strict=True):
            names = tuple(self.classes[a.label] for a in sample.annotations)
            notes = self.answers.get(sample.sha256), self.marks.get(sample.sha256)
            records[sample.sha256] = ImageRecord(self, sample, names, look, *notes)
        return records

    def with_records(self, records: Sequence[ImageRecord]) -> Self:
        """Return this set with those images in place of its own."""
        used = (name for record in records for name in record.names)
        classes = list(dict.fromkeys([*self.classes, *used]))
        changes = {
            "classes": classes,
            "samples": [relabelled(one.sample, one.names, classes) for one in records],
            "hashes": [one.look for one in records],
            "answers": {one.sample.sha256: one.answer for one in records if one.answer},
            "marks": {one.sample.sha256: one.marking for one in records if one.marking},
        }
        return self.model_copy(update=changes)

    @property
    def label_keys(self) -> dict[str, str]:
        """A hash of each image's labels, by the image's SHA-256."""
        return {sample.sha256: self._label_key(sample) for sample in self.samples}

    @property
    def content_key(self) -> str:
        return json_sha256(self.label_keys)

    def _label_key(self, sample: Sample) -> str:
        answer = self.answers.get(sample.sha256)
        if answer and answer.is_left_out:
            return "left out"
        # A box of whole numbers is read back from the file as floats.
        objects = (
            (self.classes[a.label], list(map(float, a.box_xywh)), a.crowd, a.mask)
            for a in sample.annotations
        )
        return json_sha256(sorted(map(json_sha256, objects)))


def relabelled(sample: Sample, names: Sequence[str | None], classes: Sequence[str]) -> Sample:
    """Give each annotation its name's place in `classes`. One with no name is dropped."""
    pairs = zip(sample.annotations, names, strict=True)
    annotations = tuple(replace(a, label=classes.index(name)) for a, name in pairs if name)
    return replace(sample, annotations=annotations)


def latest_records(sets: Iterable[LabelSet]) -> dict[str, ImageRecord]:
    """Return each image's record in the last set that holds it, by its SHA-256."""
    return {sha256: record for one in sets for sha256, record in one.records().items()}


# Each file's last content, and its set. `coach sort` reads every set after each answer.
_PARSED: dict[Path, tuple[bytes, LabelSet]] = {}


@dataclass(frozen=True)
class LabelStore:
    """The sets that it returns are shared: to change one, copy it."""

    folder: Path

    def paths(self) -> list[Path]:
        """Return the sets' files, the oldest first."""
        found = (path for path in self.folder.glob("*.json") if path.stem.isdecimal())
        return sorted(found, key=lambda path: int(path.stem))

    def read(self, path: Path) -> LabelSet:
        content = read_bytes(path)
        known = _PARSED.get(path)
        if known and known[0] == content:
            return known[1]
        one = _read(path)
        images = self.folder.resolve() / "images"
        if not one.labels_dataset:
            one.samples = [replace(s, path=str(images / Path(s.path).name)) for s in one.samples]
        _PARSED[path] = content, one
        return one

    def sets(self) -> list[LabelSet]:
        return list(map(self.read, self.paths()))

    def in_use(self) -> tuple[LabelSet, ...]:
        return tuple(one for one in self.sets() if one.samples and not one.withdrawn)

    def locked(self) -> AbstractContextManager[None]:
        return holding(self.folder / ".lock")

    def next_number(self) -> int:
        return max((int(path.stem) for path in self.paths()), default=0) + 1

    def add(self, new: LabelSet) -> int:
        """Store a new set, or nothing, and return its number."""
        with self.locked():
            earlier = self.sets()
            if not new.marks:  # Each mark is accepted once, and that must be on record.
                _refuse_repeat(new, earlier)
            for abandoned in self.folder.rglob(f".*{PARTIAL_SUFFIX}"):
                remove(abandoned)
            number = self.next_number()
            self.save(new.model_copy(update={"number": number}))
        return number

    def save(self, one: LabelSet) -> None:
        """Write a set, with the lock held. Its images are copied first, and one rename ends it."""
        samples = one.samples if one.labels_dataset else self._copy(one.samples)
        one.model_copy(update={"samples": samples}).write(self.folder / f"{one.number}.json")
        flush(self.folder)

    def withdraw(self, number: int, user: str | None = None) -> list[int]:
        """Stop training on a set, which stays on disk. Return the numbers of those withdrawn."""
        if not (self.folder / f"{number}.json").exists():
            raise InputError(f"{self.folder} has no set {number}. See `coach labels list`.")
        with self.locked():
            sets = {int(path.stem): _read(path) for path in self.paths()}
            chosen = sets[number]
            if chosen.withdrawn:
                raise InputError(f"Set {number} was withdrawn before. Nothing has changed.")
            copies = [n for n, one in sets.items() if n != number and _is_copy(one, chosen)]
            # The named set goes last, so that the command can be repeated after a kill.
            for each in (*copies, number):
                sets[each].withdrawn = Action(user=user or user_name())
                sets[each].write(self.folder / f"{each}.json")
            flush(self.folder)
        return sorted([*copies, number])

    def _copy(self, samples: Sequence[Sample]) -> list[Sample]:
        images = self.folder.resolve() / "images"
        images.mkdir(exist_ok=True)
        names = [sample.sha256[:24] + Path(sample.path).suffix.lower() for sample in samples]
        for sample, name in zip(samples, names, strict=True):
            if Path(sample.path) != images / name:
                with atomically(images / name) as partial:
                    partial.write_bytes(sample.read())
        flush(images)
        return [replace(sample, path=name) for sample, name in zip(samples, names, strict=True)]


def _refuse_repeat(new: LabelSet, earlier: Sequence[LabelSet]) -> None:
    """Raise InputError if every image has these very labels already."""
    in_effect = dict[str, tuple[str, LabelSet]]()
    for one in earlier:
        if not one.withdrawn:
            in_effect |= {sha256: (key, one) for sha256, key in one.label_keys.items()}
    sources = []
    for sha256, key in new.label_keys.items():
        known_key, source = in_effect.get(sha256, (None, new))
        if known_key != key:
            return
        sources.append(source)
    last = max(sources, key=lambda one: one.number)
    raise InputError(
        f"{new.source} was added before, as set {last.number}, on {last.added.time:%Y-%m-%d}. "
        "Nothing has changed."
    )


def _is_copy(one: LabelSet, original: LabelSet) -> bool:
    """Tell whether both are one export, which version 1 could store several times."""
    are_old = one.format_version == original.format_version == 1
    return are_old and not one.withdrawn and one.content_key == original.content_key


def _read(path: Path) -> LabelSet:
    fix = "Restore it, or move it away and add that export again."
    one = LabelSet.read(path, fix)
    labels = (a.label for sample in one.samples for a in sample.annotations)
    if len(one.hashes) != len(one.samples) or not all(0 <= n < len(one.classes) for n in labels):
        raise DamagedFile(path, "its labels do not fit its images and classes", fix)
    return one
