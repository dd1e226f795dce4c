"""Corrected labels: kept in `labels/NAME/`, and joined to those of a dataset that never changes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from coach_pipeline.accounts import user_name
from coach_pipeline.contract.labels import CORRECTED, LabelledImages, Sample
from coach_pipeline.datasets.checks.duplicates import find_leaks
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.locks import holding
from coach_runtime.errors import DamagedFile, InputError
from coach_runtime.storage import PARTIAL_SUFFIX, atomically, flush, json_sha256, remove
from coach_runtime.stored import Stored

_FIXED_CAMERA = 0.25  # With this share of held-out images like one in train, likeness is no sign.

Target = Literal["train", "valid"]
# From an image's classes to the split that it joins. None if the task has no use for it.
SplitFor = Callable[[list[str]], Target | None]


class Action(BaseModel):
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    user: str = Field(default_factory=user_name)


class Marking(BaseModel):
    """The operator's mark that a label was made from."""

    id: str
    by: str
    time: datetime | None


class LabelSet(Stored):
    """`N.json`: one import. Each image's labels replace any that it had before."""

    format_version: int = 2
    number: int = 0
    source: str
    classes: list[str]
    samples: list[Sample]  # In the file, a path is a name in images/.
    hashes: list[str]  # Perceptual, in base64, to find copies of held-out images by.
    added: Action = Field(default_factory=Action)
    withdrawn: Action | None = None
    marks: dict[str, Marking] = Field(default_factory=dict)  # By SHA-256. Version 1 has none.

    @property
    def label_keys(self) -> dict[str, str]:
        """A hash of each image's labels, by the image's SHA-256."""
        return {sample.sha256: self._label_key(sample) for sample in self.samples}

    @property
    def content_key(self) -> str:
        return json_sha256(self.label_keys)

    def _label_key(self, sample: Sample) -> str:
        # A box of whole numbers is read back from the file as floats.
        objects = (
            (self.classes[a.label], list(map(float, a.box_xywh)), a.crowd, a.mask)
            for a in sample.annotations
        )
        return json_sha256(sorted(map(json_sha256, objects)))


@dataclass(frozen=True)
class LabelStore:
    folder: Path

    def paths(self) -> list[Path]:
        """Return the sets' files, the oldest first."""
        found = (path for path in self.folder.glob("*.json") if path.stem.isdecimal())
        return sorted(found, key=lambda path: int(path.stem))

    def sets(self) -> list[LabelSet]:
        images = self.folder.resolve() / "images"
        found = list(map(_read, self.paths()))
        for one in found:
            one.samples = [replace(s, path=str(images / Path(s.path).name)) for s in one.samples]
        return found

    def in_use(self) -> tuple[LabelSet, ...]:
        return tuple(one for one in self.sets() if not one.withdrawn)

    def add(self, new: LabelSet) -> int:
        """Store a set, or nothing: the images are copied first, and one rename makes the set."""
        with holding(self.folder / ".lock"):
            earlier = self.sets()
            if not new.marks:  # Each mark is accepted once, and that must be on record.
                _refuse_repeat(new, earlier)
            for abandoned in self.folder.rglob(f".*{PARTIAL_SUFFIX}"):
                remove(abandoned)
            number = max((one.number for one in earlier), default=0) + 1
            kept = {"number": number, "samples": self._copy(new.samples)}
            new.model_copy(update=kept).write(self.folder / f"{number}.json")
            flush(self.folder)
        return number

    def withdraw(self, number: int) -> list[int]:
        """Stop training on a set, which stays on disk. Return the numbers of those withdrawn."""
        if not (self.folder / f"{number}.json").exists():
            raise InputError(f"{self.folder} has no set {number}. See `coach labels list`.")
        with holding(self.folder / ".lock"):
            sets = {int(path.stem): _read(path) for path in self.paths()}
            chosen = sets[number]
            if chosen.withdrawn:
                raise InputError(f"Set {number} was withdrawn before. Nothing has changed.")
            copies = [n for n, one in sets.items() if n != number and _is_copy(one, chosen)]
            # The named set goes last, so that the command can be repeated after a kill.
            for each in (*copies, number):
                sets[each].withdrawn = Action()
                sets[each].write(self.folder / f"{each}.json")
            flush(self.folder)
        return sorted([*copies, number])

    def _copy(self, samples: Sequence[Sample]) -> list[Sample]:
        images = self.folder / "images"
        images.mkdir(exist_ok=True)
        names = [sample.sha256[:24] + Path(sample.path).suffix.lower() for sample in samples]
        for sample, name in zip(samples, names, strict=True):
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


def class_for(name: str, classes: Sequence[str], options: DatasetOptions) -> str | None:
    """Apply `rename`, unless the name is one of the model's own, as in pre-labels."""
    return name if name in classes else options.new_name(name)


def corrected_id(sample: Sample) -> str:
    """Return the id that a corrected image has in the dataset."""
    return CORRECTED + sample.sha256


def merge(
    own: LabelledImages,
    sets: Sequence[LabelSet],
    hashes: Mapping[str, str],
    options: DatasetOptions,
    split_for: SplitFor,
    given_valid: Collection[str],
) -> list[Sample]:
    """Give each image of `own` the labels of the last set that holds it. New classes come last.

    Return the corrected images that are left out, as valid or test has them.
    `given_valid` has the paths that the user put in valid. coach moved the rest there from train.
    """
    hashes = dict(hashes)
    latest = dict[str, tuple[Sample, list[str | None]]]()
    for one in sets:
        names = [class_for(name, own.classes, options) for name in one.classes]
        latest |= {s.sha256: (s, [names[a.label] for a in s.annotations]) for s in one.samples}
        hashes |= {s.sha256: look for s, look in zip(one.samples, one.hashes, strict=True)}
    in_train, in_held_out, alike = _find_copies(own, [s for s, _ in latest.values()], hashes)
    moved = {row for row, s in enumerate(_samples(own, "valid")) if s.path not in given_valid}

    added: dict[str, list[Sample]] = {"train": [], "valid": []}
    replaced: dict[str, set[int]] = {"train": set(), "valid": set()}
    left_out = []
    for row, (sample, names) in enumerate(latest.values()):
        moved_copies = moved.intersection(in_held_out.get(row, ()))
        target = split_for([name for name in names if name])
        if target and moved_copies:
            target = "valid"
        is_leak = target == "train" and row in alike
        is_left_out = is_leak or (row in in_held_out and not moved_copies)
        # A part that is known to be faulty is never learnt as good, wherever else it lies.
        if target == "valid" or not is_left_out:
            replaced["train"].update(in_train.get(row, ()))
            replaced["valid"].update(moved_copies)
        if is_left_out:
            left_out.append(sample)
        elif target:
            own.classes += [n for n in dict.fromkeys(names) if n and n not in own.classes]
            added[target].append(_relabelled(sample, names, own.classes))

    for name in added.keys() & own.splits.keys():
        split = own.splits[name]
        kept = [sample for row, sample in enumerate(split.samples) if row not in replaced[name]]
        split.samples = kept + added[name]
    return left_out


def _samples(labels: LabelledImages, split: str) -> list[Sample]:
    return labels.splits[split].samples if split in labels.splits else []


def _relabelled(sample: Sample, names: Sequence[str | None], classes: Sequence[str]) -> Sample:
    pairs = zip(sample.annotations, names, strict=True)
    annotations = tuple(replace(a, label=classes.index(name)) for a, name in pairs if name)
    return replace(sample, id=corrected_id(sample), annotations=annotations)


def _find_copies(
    own: LabelledImages, corrected: Sequence[Sample], hashes: Mapping[str, str]
) -> tuple[dict[int, list[int]], dict[int, list[int]], set[int]]:
    """Return each row's copies in train, those in valid and test, and the rows only like those."""
    train = _samples(own, "train")
    held_out = [*_samples(own, "valid"), *_samples(own, "test")]
    in_train = find_leaks(train, corrected, hashes)
    in_held_out = find_leaks(held_out, corrected, hashes)
    alike = in_held_out.alike.keys() - in_train.same.keys()
    if alike and len(find_leaks(train, held_out, hashes).alike) >= _FIXED_CAMERA * len(held_out):
        alike.clear()
    return in_train.same, in_held_out.same, alike
