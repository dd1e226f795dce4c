"""A collection's photos beside their answers, as they stand at one request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.datasets.corrections import is_good
from coach_pipeline.datasets.label_sets import (
    Answer,
    ImageRecord,
    Labeller,
    LabelSet,
    Marking,
    latest_records,
)
from coach_pipeline.labelling import answers
from coach_pipeline.sorting.clicks import hot_box
from coach_pipeline.sorting.kinds import Kinds
from coach_pipeline.sorting.pile import Pile
from coach_pipeline.sorting.workspace import MARKS, PHOTOS, Workspace
from coach_runtime.errors import InputError
from coach_runtime.station.marks import HASH_DIGITS, Mark

# So many of the most unusual must be good in a row: a count, or a share of a large pile.
_GOOD_IN_A_ROW, _GOOD_SHARE = 30, 0.02


@dataclass(frozen=True)
class Labels:
    """What a person says of a photo."""

    kind: str | None  # None leaves it out.
    outlines: Sequence[tuple[str, Annotation]] = ()  # Each with its kind.
    is_outline_rejected: bool = False


class Review:
    def __init__(self, workspace: Workspace, key: str) -> None:
        self.workspace = workspace
        self.collection = workspace.collection(key)
        self.photos = self.collection.photos
        self.is_whole = self.photos.is_whole  # First, so that it is not newer than the order.
        self.order = self.photos.order()
        self.records = latest_records(workspace.store.in_use())

    @cached_property
    def marks(self) -> dict[str, Mark]:
        """The waiting marks, by the start of their images' SHA-256."""
        is_shown = self.collection.key == MARKS
        return {one.image.stem: one for one in self.workspace.marks().waiting()} if is_shown else {}

    @cached_property
    def waiting(self) -> list[str]:
        """The photos that need an answer, the most wanted first."""
        if self.collection.key == MARKS:
            return [sha256 for sha256 in self.order if sha256[:HASH_DIGITS] in self.marks]
        return [sha256 for sha256 in self.order if sha256 not in self.records]

    @cached_property
    def answered(self) -> list[ImageRecord]:
        """The collection's records, the earliest first."""
        found = (self.records[sha256] for sha256 in self.order if sha256 in self.records)
        return sorted(found, key=lambda record: record.time)

    @cached_property
    def kinds(self) -> Kinds:
        names = (name for record in self.records.values() for name in record.names)
        return self.workspace.kinds.with_names(names, self.workspace.project.settings)

    @cached_property
    def faulty(self) -> list[ImageRecord]:
        return [one for one in self.answered if self.verdict_of(one) == "faulty"]

    @property
    def to_outline(self) -> list[str]:
        undecided = (one for one in self.faulty if one.answer and one.has_only_class)
        return [one.sample.sha256 for one in undecided if not one.is_outline_rejected]

    @property
    def good_in_a_row(self) -> int:
        """How many of the pile's most unusual photos have been good, since the last faulty one."""
        since = self.faulty[-1].time if self.faulty else None
        later = (one for one in self.answered if since is None or one.time > since)
        notes = (one.answer for one in later if one.answer and self.is_good(one))
        return sum(answer.pile_size == len(self.order) for answer in notes)

    @property
    def is_rest_likely_good(self) -> bool:
        enough = max(_GOOD_IN_A_ROW, _GOOD_SHARE * len(self.order))
        return self.is_whole and bool(self.waiting) and self.good_in_a_row >= enough

    def is_good(self, record: ImageRecord) -> bool:
        return is_good(record, self.workspace.project.settings)

    def verdict_of(self, record: ImageRecord) -> str:
        if record.is_left_out:
            return "left-out"
        if record.label_set.labelled_by == "model":
            return "by-model"
        return "good" if self.is_good(record) else "faulty"

    def teach(self) -> None:
        """Have the order learn from what people have said."""
        good = [one.sample.sha256 for one in self.answered if self.verdict_of(one) == "good"]
        self.photos.learn(good, [one.sample.sha256 for one in self.faulty])

    def describe(self, sha256: str) -> dict[str, Any]:
        sample = self.photos.find(sha256).sample
        heat = self.photos.heat(sha256)
        record = self.records.get(sha256)
        mark = self.marks.get(sha256[:HASH_DIGITS])
        return {
            "sha256": sha256,
            "name": sample.file_name,
            "width": sample.width,
            "height": sample.height,
            "odd_box": None if heat is None else hot_box(heat, (sample.width, sample.height)),
            "revision": answers.revision_of(record),
            "answer": record and self._describe_record(record),
            "mark": mark and {"verdict": mark.verdict, "by": mark.by},
        }

    def answer(
        self, user: str, seen: Mapping[str, str], labels: Labels, is_in_order: bool = False
    ) -> answers.Change | None:
        """Give photos those labels. `seen` has the revision of each that the person saw."""
        pile_size = len(self.order) if is_in_order and self._is_ranked else None
        record = partial(self._record, self._new_set(user, "person"), labels, pile_size)
        return self._save(list(map(record, seen)), seen)

    def call_rest_good(self, user: str, count: int) -> answers.Change | None:
        """Label the waiting photos good, as the model's work. The person saw `count` of them."""
        if not (self._is_ranked and self.waiting and self.kinds.good):
            raise InputError("Only a pile that has been read whole can have its rest called good.")
        if count != len(self.waiting):
            raise answers.Conflict(f"Now {len(self.waiting):,} photos have no answer. Look again.")
        labels = Labels(self.kinds.good[0])
        record = partial(self._record, self._new_set(user, "model"), labels, None)
        return self._save(list(map(record, self.waiting)), dict.fromkeys(self.waiting, ""))

    @property
    def _is_ranked(self) -> bool:
        return isinstance(self.photos, Pile) and self.is_whole

    def _new_set(self, user: str, labelled_by: Labeller) -> LabelSet:
        labels_dataset = self.workspace.is_pile and self.collection.key == PHOTOS
        return answers.new_set(self.collection.source, user, labelled_by, labels_dataset)

    def _save(
        self, records: Sequence[ImageRecord], seen: Mapping[str, str]
    ) -> answers.Change | None:
        change = answers.save(self.workspace.store, records, seen)
        self.workspace.link()  # Only now, or the sensor would try to train it with no labels.
        return change

    def _record(
        self, label_set: LabelSet, labels: Labels, pile_size: int | None, sha256: str
    ) -> ImageRecord:
        photo = self.photos.find(sha256)
        old = self.records.get(sha256)
        objects = self._objects(photo.sample, labels, old)
        sample = replace(photo.sample, annotations=tuple(one for _, one in objects))
        names = tuple(self.kinds.spelling(name) for name, _ in objects)
        answer = Answer(
            is_left_out=not objects,
            is_outline_rejected=labels.is_outline_rejected,
            pile_size=pile_size,
        )
        new = ImageRecord(label_set, sample, names, photo.look, answer)
        mark = self.marks.get(sha256[:HASH_DIGITS])
        if mark and objects and mark.verdict == ("ok" if self.is_good(new) else "nok"):
            return replace(new, marking=Marking(id=mark.id, by=mark.by, time=mark.time))
        if old and not mark and self.verdict_of(old) == self.verdict_of(new) == "faulty":
            # Only its kind or its outlines have changed, so it keeps its place among the answers.
            answer.time = old.time
            return replace(new, marking=old.marking)
        return new

    def _objects(
        self, photo: Sample, labels: Labels, old: ImageRecord | None
    ) -> list[tuple[str, Annotation]]:
        """Return the labels to save. A photo keeps its outlines when only its kind is changed."""
        if labels.outlines or not labels.kind:
            return list(labels.outlines)
        is_faulty = not self.workspace.project.settings.is_good(labels.kind)
        if old and old.names and is_faulty and not labels.is_outline_rejected:
            return [(labels.kind, annotation) for annotation in old.sample.annotations]
        return [(labels.kind, Annotation(0, (0, 0, photo.width, photo.height)))]

    def _describe_record(self, record: ImageRecord) -> dict[str, Any]:
        return {
            "kinds": list(dict.fromkeys(record.names)),
            "verdict": self.verdict_of(record),
            "is_outlined": record.has_outlines,
            "user": record.label_set.added.user,
        }
