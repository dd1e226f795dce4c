"""Operators' marks: each waits until it is accepted as a label, or rejected."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, Field

from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.datasets.checks.duplicates import perceptual_hash
from coach_pipeline.datasets.index.names import is_good_name
from coach_pipeline.datasets.label_sets import Action, ImageRecord, LabelSet, Marking
from coach_pipeline.home.layout import Home
from coach_pipeline.locks import holding
from coach_pipeline.recipes.catalogue import find_recipe
from coach_pipeline.tasks.inspection.anomaly import AnomalyTask
from coach_runtime.errors import InputError, ModelError
from coach_runtime.images.decoding import glance
from coach_runtime.models.manifest import Manifest
from coach_runtime.station.marks import HASH_DIGITS, Mark, Marks
from coach_runtime.storage import file_sha256
from coach_runtime.stored import Stored

SOURCE = "operators' marks"
AUTOMATIC = "automatic"  # In place of a user, where no person accepted a mark.
_FAULTY = "nok"  # The class of a faulty part, for a model that knows only good ones.
_UNCHANGED = "Nothing has changed."

State = Literal["waiting", "accepted", "rejected", "withdrawn", "labelled"]


@dataclass(frozen=True)
class MarkStatus:
    mark: Mark
    state: State
    decided_by: str | None = None
    set_number: int | None = None


class _Rejection(BaseModel):
    marked: datetime | None  # A later mark on the same image waits again.
    rejected: Action


class _Rejections(Stored):
    """`labels/NAME/rejected-marks.json`."""

    marks: dict[str, _Rejection] = Field(default_factory=dict)  # By the mark's id.


def adopt_marks(home: Home, name: str) -> int:
    """Accept the waiting marks if the home's `accept_marks` is on. Return how many."""
    if not Marks(home.inspections(name)).all() or not home.settings().accept_marks:
        return 0
    accepted = MarkReview(home, name).accept_automatically()
    return len(accepted.samples) if accepted else 0


def added_by(one: LabelSet) -> str:
    """Return who added a set. For marks, that is who accepted them."""
    was_never_accepted = one.source == SOURCE and one.format_version == 1
    return AUTOMATIC if was_never_accepted else one.added.user


class MarkReview:
    """One dataset's marks. An accepted mark is one that a label set holds."""

    def __init__(self, home: Home, name: str) -> None:
        self._home = home
        self._name = name
        self._store = home.labels(name)
        self._rejections_path = self._store.folder / "rejected-marks.json"

    def statuses(self) -> list[MarkStatus]:
        marks = Marks(self._home.inspections(self._name)).all()
        if not marks:
            return []
        rejections = self._rejections()
        labels = defaultdict[str, list[ImageRecord]](list)
        for one in reversed(self._store.sets()):
            for sha256, record in one.records().items():
                labels[sha256[:HASH_DIGITS]].append(record)
        return [self._status(mark, labels[mark.image.stem], rejections) for mark in marks]

    def waiting(self) -> list[Mark]:
        return [status.mark for status in self.statuses() if status.state == "waiting"]

    def accept(self, ids: Collection[str]) -> LabelSet:
        """Add these waiting marks as one label set, or raise InputError and add none."""
        with self._locked():
            marks = self._find(ids)
            return self._add([(mark, *self._label(mark)) for mark in marks], Action())

    def accept_automatically(self) -> LabelSet | None:
        """Add every waiting mark that is a whole label. The others go on waiting."""
        with self._locked():
            labelled = []
            for mark in self.waiting():
                with suppress(InputError):
                    labelled.append((mark, *self._label(mark)))
            return self._add(labelled, Action(user=AUTOMATIC)) if labelled else None

    def reject(self, ids: Collection[str], user: str | None = None) -> list[Mark]:
        """Record that these waiting marks are wrong. Their images stay on disk."""
        rejected = Action(user=user) if user else Action()
        with self._locked():
            marks = self._find(ids)
            rejections = self._rejections()
            for mark in marks:
                rejections.marks[mark.id] = _Rejection(marked=mark.time, rejected=rejected)
            rejections.write(self._rejections_path)
        return marks

    def undo_rejection(self, id_: str) -> None:
        with self._locked():
            rejections = self._rejections()
            rejections.marks.pop(id_, None)
            rejections.write(self._rejections_path)

    def class_of(self, mark: Mark) -> str | None:
        """Return the class that a mark gives its image, or None if its verdict is not enough."""
        good = self._model.get("good_classes")
        if good is None:  # A detector needs outlines.
            return None
        if self._knows_only_good_parts:
            return str(good[0]) if mark.verdict == "ok" else _FAULTY
        faulty = [name for name in self._model["classes"] if name not in good]
        choices = good if mark.verdict == "ok" else faulty
        return str(choices[0]) if len(choices) == 1 else None

    @cached_property
    def _model(self) -> dict[str, Any]:
        """The live model's recipe and fields, or nothing if there is none."""
        try:
            manifest = Manifest.read(self._home.registry(self._name).current)
        except ModelError:
            return {}
        return {**manifest.fields, "recipe": manifest.recipe}

    @property
    def _knows_only_good_parts(self) -> bool:
        return isinstance(find_recipe(self._model["recipe"]).task, AnomalyTask)

    def _locked(self) -> AbstractContextManager[None]:
        return holding(self._store.folder / ".marks.lock")

    def _rejections(self) -> _Rejections:
        if not self._rejections_path.exists():
            return _Rejections()
        fix = "Restore it, or delete it: the marks that were rejected then wait again."
        return _Rejections.read(self._rejections_path, fix)

    def _status(
        self, mark: Mark, labels: Sequence[ImageRecord], rejections: _Rejections
    ) -> MarkStatus:
        """`labels` are those that any set has for the mark's image, the newest first."""
        rejection = rejections.marks.get(mark.id)
        if rejection and rejection.marked == mark.time:
            return MarkStatus(mark, "rejected", rejection.rejected.user)
        for record in labels:
            one = record.label_set
            is_this_mark = self._mark_id(record) == mark.id
            if one.withdrawn:
                if is_this_mark and not _was_made_after(mark, one.withdrawn.time):
                    return MarkStatus(mark, "withdrawn", one.withdrawn.user, one.number)
                continue
            if is_this_mark:
                return MarkStatus(mark, "accepted", added_by(one), one.number)
            if one.source != SOURCE and not _was_made_after(mark, record.time):
                return MarkStatus(mark, "labelled", one.added.user, one.number)
            break  # The mark disputes the label that is in use.
        return MarkStatus(mark, "waiting")

    def _mark_id(self, record: ImageRecord) -> str | None:
        """Return the id of the mark that a label was made from, if any."""
        if record.marking:
            return record.marking.id
        if record.label_set.source != SOURCE:
            return None
        class_name = record.names[0]  # Version 1 has only the class.
        is_good = is_good_name(class_name) or class_name in self._model.get("good_classes", ())
        return f"{'ok' if is_good else 'nok'}-{record.sample.sha256[:HASH_DIGITS]}"

    def _find(self, ids: Collection[str]) -> list[Mark]:
        """Return the marks with these ids, which must all be waiting."""
        statuses = {status.mark.id: status for status in self.statuses()}
        command = f"coach labels marks {shlex.quote(self._name)}"
        for id_ in ids:
            status = statuses.get(id_)
            if status is None:
                raise InputError(f"{self._name} has no mark {id_!r}. See `{command}`. {_UNCHANGED}")
            if status.state != "waiting":
                raise InputError(
                    f"The mark {id_} is not waiting: it was {status.state} ({status.decided_by}). "
                    f"See `{command} --all`. {_UNCHANGED}"
                )
        return [status.mark for id_, status in statuses.items() if id_ in ids]

    def _label(self, mark: Mark) -> tuple[Sample, str]:
        """Return a mark's image with its label, and its perceptual hash."""
        class_name = self.class_of(mark)
        if class_name is None:
            raise InputError(self._why_no_label(mark))
        try:
            (width, height), small = glance(mark.image.read_bytes(), str(mark.image))
            sha256 = file_sha256(mark.image)
        except (InputError, OSError) as error:
            raise InputError(
                f"The image of {mark.id} cannot be read. {error} Reject the mark. {_UNCHANGED}"
            ) from error
        depth = None
        if small.peak is not None:
            depth = min(self._model.get("bit_depth") or 16, small.depth)
        whole = Annotation(self._classes.index(class_name), (0, 0, width, height))
        path = mark.image
        sample = Sample(path.stem, path.name, str(path), sha256, width, height, (whole,), depth)
        return sample, perceptual_hash(small.image)

    def _why_no_label(self, mark: Mark) -> str:
        if not self._model:
            return f"{self._name} has no promoted model to take classes from. Train one."
        return (
            f"The mark {mark.id} gives only a verdict, and {self._name} needs the class or the "
            f"outlines. Label it on the page: coach sort {shlex.quote(self._name)}. {_UNCHANGED}"
        )

    @property
    def _classes(self) -> list[str]:
        classes = list(self._model["classes"])
        if self._knows_only_good_parts and _FAULTY not in classes:
            classes.append(_FAULTY)
        return classes

    def _add(self, labelled: Sequence[tuple[Mark, Sample, str]], accepted: Action) -> LabelSet:
        new = LabelSet(source=SOURCE, classes=self._classes, samples=[], hashes=[], added=accepted)
        for mark, sample, look in labelled:
            new.samples.append(sample)
            new.hashes.append(look)
            new.marks[sample.sha256] = Marking(id=mark.id, by=mark.by, time=mark.time)
        new.number = self._store.add(new)
        return new


def _was_made_after(mark: Mark, time: datetime) -> bool:
    return mark.time is not None and mark.time > time
