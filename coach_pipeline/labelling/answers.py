"""Saves each answer of `coach sort` at once, in its giver's open label set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from coach_pipeline.datasets.label_sets import (
    Action,
    ImageRecord,
    Labeller,
    LabelSet,
    LabelStore,
    latest_records,
)
from coach_runtime.errors import InputError
from coach_runtime.storage import json_sha256


class Conflict(InputError):
    """Someone else has answered meanwhile."""


@dataclass(frozen=True)
class Change:
    """What it takes to undo one call of `save`."""

    number: int  # Of the set.
    replaced: dict[str, ImageRecord]  # That set's earlier records, by SHA-256.
    revisions: dict[str, str]  # Of the new ones.


def new_set(source: str, user: str, labelled_by: Labeller, labels_dataset: bool) -> LabelSet:
    return LabelSet(
        source=source,
        classes=[],
        samples=[],
        hashes=[],
        added=Action(user=user),
        labelled_by=labelled_by,
        is_open=True,
        labels_dataset=labels_dataset,
    )


def revision_of(record: ImageRecord | None) -> str:
    """Return a text that changes with each answer for the image."""
    return json_sha256([record.time.timestamp(), _labels_of(record)])[:16] if record else ""


def save(
    store: LabelStore, records: Sequence[ImageRecord], seen: Mapping[str, str]
) -> Change | None:
    """Save all the records, which share one `new_set`, or none.

    `seen` has each image's revision as the giver saw it. Raise Conflict if someone has given other
    labels since. If they gave the same, theirs stand.
    """
    with store.locked():
        current = latest_records(store.in_use())
        new = {}
        for record in records:
            sha256 = record.sample.sha256
            theirs = current.get(sha256)
            if revision_of(theirs) == seen[sha256]:
                new[sha256] = record
            elif not theirs or _labels_of(theirs) != _labels_of(record):
                raise Conflict(_describe_conflict(record, theirs))
        if not new:
            return None
        # The last set that holds an image wins, so an earlier one cannot take its answer.
        least = max((current[s].label_set.number for s in new if s in current), default=0)
        target = _open_set(store, records[0].label_set, least)
        before = target.records()
        store.save(target.with_records(list((before | new).values())))
    replaced = {sha256: before[sha256] for sha256 in new if sha256 in before}
    return Change(target.number, replaced, {s: revision_of(one) for s, one in new.items()})


def undo(store: LabelStore, change: Change | None) -> None:
    """Put back what a change replaced. Raise Conflict if anything has come after it."""
    if not change:
        raise Conflict(
            "Someone else gave that answer first, so it stays. Answer again to change it."
        )
    with store.locked():
        current = latest_records(store.in_use())
        if any(revision_of(current.get(s)) != own for s, own in change.revisions.items()):
            raise Conflict("That answer has been changed or withdrawn since, so it stays so.")
        target = next(one for one in store.in_use() if one.number == change.number)
        if not target.is_open:
            raise Conflict(f"Set {target.number} is finished. Answer again, or withdraw it.")
        kept = {s: one for s, one in target.records().items() if s not in change.revisions}
        store.save(target.with_records(list((kept | change.replaced).values())))


def finish(store: LabelStore) -> None:
    """Close every open set. Later answers go to new ones."""
    with store.locked():
        for one in store.in_use():
            if one.is_open:
                store.save(one.model_copy(update={"is_open": False}))


def _labels_of(record: ImageRecord) -> object:
    objects = [(list(map(float, one.box_xywh)), one.mask) for one in record.sample.annotations]
    return record.names, objects, record.is_left_out, record.is_outline_rejected


def _open_set(store: LabelStore, wanted: LabelSet, least: int) -> LabelSet:
    """Return the last open set that is like `wanted` and has at least that number, or a new one."""

    def key(one: LabelSet) -> object:
        return one.source, one.added.user, one.labelled_by, one.labels_dataset

    for one in reversed(store.sets()):
        if one.is_open and not one.withdrawn and one.number >= least and key(one) == key(wanted):
            return one
    return wanted.model_copy(update={"number": store.next_number()})


def _describe_conflict(ours: ImageRecord, theirs: ImageRecord | None) -> str:
    name = ours.sample.file_name
    news = f"The answer for {name} was taken back meanwhile."
    if theirs:
        said = "left out" if theirs.is_left_out else ", ".join(dict.fromkeys(theirs.names))
        news = f"{theirs.label_set.added.user} has just answered {name}: {said or 'good'}."
    return f"{news} Yours is not saved. To change it, answer again."
