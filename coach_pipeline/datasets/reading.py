"""From a folder to labelled images in their splits, with all that is wrong with them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from coach_pipeline.contract.events import Event, Notice
from coach_pipeline.contract.labels import LabelledImages, Sample, Split
from coach_pipeline.datasets import coverage, pile
from coach_pipeline.datasets.checks import duplicates
from coach_pipeline.datasets.checks.duplicates import choose_valid, find_leaks
from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.checks.same_part import are_same_part
from coach_pipeline.datasets.classes import Classes, KnownIds, changed_ids, ids_for
from coach_pipeline.datasets.corrections import (
    SplitFor,
    as_boxes,
    is_labelled_by,
    merge,
    records_for_task,
)
from coach_pipeline.datasets.formats import unread
from coach_pipeline.datasets.formats.detect import LAYOUTS, read_parts
from coach_pipeline.datasets.formats.parts import Part
from coach_pipeline.datasets.index.image_facts import inspect_images
from coach_pipeline.datasets.index.listing import MAX_FILES, Stamp, list_files
from coach_pipeline.datasets.index.names import SPLIT_NAMES, split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of, group_by
from coach_pipeline.datasets.label_sets import ImageRecord, LabelSet
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.samples import SampleReader, choose_bit_depth, refuse_crowded
from coach_runtime.images.tiling import Tiling, tiles_of

MIN_OBJECTS = {"train": 10, "valid": 5}
_MAX_COMPARED = 50  # Pairs, the most alike first. Each is decoded again, and one is enough to warn.


@dataclass(frozen=True)
class ReadOptions:
    options: DatasetOptions = DatasetOptions()  # noqa: RUF009 (it is frozen)
    input_size: int | None = None  # The side of the square that the model sees.
    report: Callable[[Event], None] = lambda event: None
    is_for_training: bool = True  # If not, any splits will do, and none is made.
    tile_size: int | None = None  # The side of the tiles that the model is given, if it is.
    max_objects: int | None = None  # The most that the model can find in an image or tile.
    stretched_size: int | None = None  # `input_size`, if whole images are stretched to it.
    corrections: Sequence[LabelSet] = ()
    known_ids: KnownIds = field(default_factory=dict)

    def list_files(self, folder: Path) -> dict[str, Stamp]:
        """List a dataset's files. Only a pile can have labels for those in unlabeled/."""
        return list_files(folder, ()) if is_labelled_by(self.corrections) else list_files(folder)


def count_objects(split: Split) -> Counter[int]:
    return Counter(a.label for sample in split.samples for a in sample.annotations)


def _by_folder(part: Part) -> list[Part]:
    """Divide one file for all splits as its images are, if they lie in train/ and valid/."""
    if part.split:
        return [part]
    entries = group_by(part.entries, lambda entry: split_of_folder(folder_of(entry.file)))
    if "train" not in entries or None in entries:
        return [part]
    return [replace(part, split=split, entries=own) for split, own in entries.items()]


class Reader:
    is_sorted = False  # Whether each image's one annotation is its class.

    def __init__(self, folder: Path, stamps: dict[str, Stamp], how: ReadOptions) -> None:
        self.problems = Problems()
        self._how = how
        self.format: str | None = None
        self.labels = LabelledImages(classes=[], splits={})
        self._tree = Tree(folder, how.options.without_excluded(stamps), self.problems)
        self._origins: dict[str, str] = {}
        self._files: dict[str, str] = {}  # In the tree, by real path.
        self._given_valid: set[str] = set()  # The paths that the user put in valid.
        self.hashes: dict[str, str] = {}  # Perceptual, by SHA-256.
        self._records: dict[str, ImageRecord] = {}  # Of the label sets, by SHA-256.
        self._check_listing(stamps)
        if not self.problems.errors:
            self._read()
        self.problems.group()

    def _check_listing(self, stamps: dict[str, Stamp]) -> None:
        tree = self._tree
        if "/" in stamps:
            tree.error("missing-dataset", "", f"This is not a folder that can be read. {LAYOUTS}")
        elif len(stamps) > MAX_FILES:
            tree.error("too-large", "", f"It has over {MAX_FILES:,} files. Check its links.")
        for folder in (file for file in tree.stamps if file[:-1] and file.endswith("/")):
            tree.warn("unreadable-folder", folder, "It cannot be listed. Check its permissions.")

    def _read(self) -> None:
        tree = self._tree
        how = self._how
        how.report(Notice(message="Reading the labels."))
        self._read_label_sets()
        read = self._read_pile if is_labelled_by(how.corrections) else self._read_own
        parts, were_parsed = read()
        refuse_crowded(tree, parts)
        classes = Classes(tree, parts, how.options, how.known_ids)
        self.labels.classes = list(classes.names)
        facts = inspect_images(tree, [e.file for part in parts for e in part.entries], how.report)
        self.hashes = {one.sha256: one.look for one in facts.values()}
        coverage.check_pages(tree, facts)
        trained = {e.file for part in parts if part.split in ("train", None) for e in part.entries}
        bit_depth = choose_bit_depth(tree, facts, trained, how.options.bit_depth)

        how.report(Notice(message="Checking the labels."))
        reader = SampleReader(tree, facts, how.input_size, how.tile_size, bit_depth)
        splits = self.labels.splits
        for part in parts:
            name = part.split or "train"
            self._origins.setdefault(name, part.origin)
            split = splits.setdefault(name, Split(category_ids=classes.own_ids(part), samples=[]))
            self._add(split, part, list(reader.read(part, classes.labels(part))))
        if "valid" in splits:
            self._given_valid = {sample.path for sample in splits["valid"].samples}
        if how.is_for_training:
            self._check_splits(were_parsed)
        self._check_density()
        ordered = {name: splits[name] for name in SPLIT_NAMES if name in splits}
        self.labels = LabelledImages(classes=self.labels.classes, splits=ordered)

    def _read_label_sets(self) -> None:
        how = self._how
        self._records, lacking = records_for_task(how.corrections, how.options, self.is_sorted)
        if lacking:
            message = (
                f"{len(lacking):,} faulty photo(s), such as {lacking[0].file_name}, have no "
                "outline, so a detector cannot use them. Outline them with `coach sort`."
            )
            self._tree.warn("missing-outlines", "", message)

    def _read_own(self) -> tuple[list[Part], bool]:
        """Return the labels in the dataset's files, and whether those could all be parsed."""
        tree = self._tree
        is_for_training = self._how.is_for_training
        self.format, whole = self._read_parts()
        parts = [part for one in whole for part in _by_folder(one)]
        were_parsed = not self.problems.errors
        if were_parsed and not self.is_sorted:
            unread.check_unread_objects(tree, parts)
        unread.check_other_files(tree, were_parsed and is_for_training)
        coverage.check_unlisted_images(tree, parts, is_for_training)
        return self._chosen(parts), were_parsed

    def _read_pile(self) -> tuple[list[Part], bool]:
        """Return what `_read_own` does, for a dataset whose labels are all in label sets."""
        tree = self._tree
        how = self._how
        self.format = pile.FORMAT
        if pile.has_own_labels(tree, how.options):
            numbers = ", ".join(str(one.number) for one in how.corrections if one.labels_dataset)
            message = (
                f"It was sorted with `coach sort`, and now has labels of its own too. Withdraw the "
                f"set(s) {numbers} with `coach labels withdraw`, or move those labels out, and add "
                "them with `coach labels add`."
            )
            tree.error("two-formats", "", message)
            return [], False
        part = pile.read_pile(tree, self._records, how.report)
        if not part.entries:
            tree.error("no-annotations", "", "No photo has a label yet. Go on with `coach sort`.")
        return [part], bool(part.entries)

    def _read_parts(self) -> tuple[str | None, list[Part]]:
        return read_parts(self._tree, self._how.options)

    def _chosen(self, parts: list[Part]) -> list[Part]:
        """Leave out a part with no split beside a train split: it is usually all splits in one."""
        parts = [part for part in parts if part.entries or part.split in ("train", None)]
        if not any(part.split == "train" for part in parts):
            return parts
        for part in (part for part in parts if not part.split):
            message = "Its name gives no split, so it is not used. Put train or valid in its name."
            self._tree.warn("unused-annotations", part.origin, message)
        return [part for part in parts if part.split]

    def _add(self, split: Split, part: Part, found: Sequence[tuple[str, Sample]]) -> None:
        ids = {str(s.id) for s in split.samples}
        earlier = {s.path for s in split.samples}
        names: dict[str, Sample] = {}
        for file, sample in found:
            self._files[sample.path] = file
            if sample.path in earlier or names.setdefault(file, sample) is not sample:
                self._tree.error(
                    "ambiguous-image",
                    part.origin,
                    f"{sample.file_name!r} leads to {file}, which another entry labels too. "
                    "Restore its own image, or remove one entry.",
                )
            # Two files of one split can both count from 1.
            split.samples.append(replace(sample, id=file) if str(sample.id) in ids else sample)

    def _check_splits(self, were_parsed: bool) -> None:
        splits = self.labels.splits
        tree = self._tree
        if "train" not in splits:
            if were_parsed and not self.problems.counts["missing-split"]:
                tree.error("missing-split", "train", "The train split is missing. Add it.")
            return
        for name in ("valid", "test"):
            if name in splits:
                self._check_leaks(name)
        if not self.problems.errors:  # Or counts would be off, by whatever could not be read.
            self._complete_splits()

    def _complete_splits(self) -> None:
        splits = self.labels.splits
        if "valid" not in splits and splits["train"].samples:
            self._hold_out()
        self._add_corrections()
        for name, fewest in MIN_OBJECTS.items():
            if name in splits:
                self._check_counts(name, fewest)
        if "valid" in splits:  # A model takes its ids from there.
            ids = dict(zip(self.labels.classes, splits["valid"].category_ids, strict=True))
            if warning := changed_ids(ids, self._how.known_ids):
                self._tree.warn("changed-class-ids", self._origins["valid"], warning)

    def _add_corrections(self, split_for: SplitFor = lambda names: "train") -> None:
        """Join the corrected labels. Call it after `_hold_out`, so that they move no image."""
        how = self._how
        labels = self.labels
        records = list(self._records.values())
        if is_labelled_by(how.corrections):  # The pile's own photos have their labels already.
            others = (one for one in records if not one.label_set.labels_dataset)
            records = [one for one in others if one.sample.sha256 not in self.hashes]
        if not records:
            return
        if not (self.is_sorted or any(split.has_masks for split in labels.splits.values())):
            # Or a few outlines from the page would have a detector of boxes learn masks.
            records = [as_boxes(one) if one.answer else one for one in records]
        old_count = len(labels.classes)
        left_out = merge(labels, records, self.hashes, how.options, split_for, self._given_valid)
        taken = [id_ for split in labels.splits.values() for id_ in split.category_ids]
        new_ids = ids_for(labels.classes[old_count:], taken, how.known_ids)
        for split in labels.splits.values():
            split.category_ids = [*split.category_ids, *new_ids]
        for sample in left_out:
            message = (
                f"The corrected image {sample.file_name} is also in valid or test, so it is "
                "left out. If its labels are wrong there, fix them in the dataset."
            )
            self._tree.warn("correction-held-out", "", message)

    def _hold_out(self) -> None:
        options = self._how.options
        train = self.labels.splits["train"]
        everything = train.samples
        hashes = duplicates.stack([self.hashes[sample.sha256] for sample in everything])
        rows, kept_together = choose_valid(
            everything, hashes, options.valid_share, options.split_seed
        )
        train.samples = [sample for row, sample in enumerate(everything) if row not in rows]
        has_some = bool(self._split("valid").samples)
        lack = "valid lacks good or faulty parts" if has_some else "There is no validation split"
        self._split("valid").samples += [everything[row] for row in sorted(rows)]
        self._origins["valid"] = self._origins["train"]
        caveat = "" if kept_together else " Most look alike, so only copies are kept together."
        self._tree.warn(
            "split-made",
            "",
            f"{lack}, so {len(rows)} of {len(everything)} images are held "
            f"out for it, with split_seed {options.split_seed}.{caveat} Add your own to choose.",
        )

    def _split(self, name: str) -> Split:
        splits = self.labels.splits
        return splits.setdefault(name, Split(category_ids=splits["train"].category_ids, samples=[]))

    def _check_leaks(self, name: str) -> None:
        train = self.labels.splits["train"]
        samples = train.samples
        held_out = self.labels.splits[name].samples
        leaks = find_leaks(samples, held_out, self.hashes)

        def file(sample: Sample) -> str:
            return self._files[sample.path]

        if leaks.same and (name == "test" or self._how.options.drop_leaks):
            doomed = {row for rows in leaks.same.values() for row in rows}
            train.samples = [sample for row, sample in enumerate(samples) if row not in doomed]
            self._tree.warn(
                "leaks-dropped",
                file(samples[min(doomed)]),
                f"{len(doomed)} image(s) such as this are also in {name}, and are left out of "
                "train.",
            )
        else:
            for row, (other, *_) in leaks.same.items():
                self._tree.error(
                    "image-in-two-splits",
                    file(held_out[row]),
                    f"It is in {name}, and in train as {file(samples[other])}, so scores would be "
                    "too high. Remove one, or set `drop_leaks: true`.",
                )
        alike = [(held_out[row], samples[other]) for row, other in leaks.alike.items()]
        compared = alike[:_MAX_COMPARED]
        twins = [(held_out[row], samples[other]) for row, other in leaks.twins.items()]
        twins += compress(compared, are_same_part(compared, samples))
        for ours, theirs in twins[:1]:
            count = f"{'At least ' * (len(alike) > len(compared))}{len(twins)}"
            self._tree.warn(
                "near-duplicates",
                file(ours),
                f"{count} image(s) of {name} show the same part as one in train, as this does "
                f"{file(theirs)}, so scores may be too high. Keep a part's images in one split.",
            )

    def _check_density(self) -> None:
        most = self._how.max_objects
        if not most:
            return
        tiling = Tiling(self._how.tile_size, 0) if self._how.tile_size else None
        samples = (sample for split in self.labels.splits.values() for sample in split.samples)
        dense = [
            sample
            for sample in samples
            if len(sample.annotations) > most  # Saves cutting every image up.
            and len(sample.annotations)
            > most * len(tiles_of((sample.width, sample.height), tiling))
        ]
        if dense:
            self._tree.warn(
                "dense-objects",
                self._files.get(dense[0].path, ""),
                f"{len(dense)} image(s) such as this have more objects than the {most} that the "
                "model can find at once, so some will be missed. Set a smaller `tile_size`.",
            )

    def _check_counts(self, name: str, fewest: int) -> None:
        counts = count_objects(self.labels.splits[name])
        origin = self._origins[name]
        if not counts:
            self._tree.error("no-objects", origin, f"{name} has no objects. Label more images.")
            return
        effect = "learnt" if name == "train" else "scored"
        classes = self.labels.classes
        if absent := [class_ for label, class_ in enumerate(classes) if not counts[label]]:
            self._tree.warn(
                "class-without-objects",
                origin,
                f"Nothing in {name} is labelled {', '.join(absent):.500}, so that cannot be "
                f"{effect}. Add examples, or list the class under `ignore`.",
            )
        if rare := [f"{classes[c]} ({n})" for c, n in sorted(counts.items()) if n < fewest]:
            self._tree.warn(
                "few-examples",
                origin,
                f"{name} has under {fewest} of {', '.join(rare):.500}, too few to be {effect} "
                "well. Add examples.",
            )
