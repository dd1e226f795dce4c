"""From class folders to images in their splits, with all that is wrong with them."""

from collections import Counter
from itertools import chain

from coach_pipeline.contract.labels import Sample, SortedImages, SortedSplit
from coach_pipeline.datasets.checks.duplicates import pixels_sha256
from coach_pipeline.datasets.corrections import Target
from coach_pipeline.datasets.formats import folders, masks
from coach_pipeline.datasets.formats.image_labels import ImageLabels
from coach_pipeline.datasets.formats.parts import Part, entries_of
from coach_pipeline.datasets.formats.unread import refuse_unread_labels
from coach_pipeline.datasets.index.names import has_faulty_word
from coach_pipeline.datasets.index.tree import group_by, stem_of
from coach_pipeline.datasets.reading import Reader

_IMBALANCE = 10
_BINARY = {"0", "1", "-1", "True", "False", "true", "false", "TRUE", "FALSE", "yes", "no"}
_DECIDE = (
    "List this folder under `good_classes` or `faulty_classes` if it is a class, or else under "
    "`exclude`."
)
MIN_GOOD = 6  # To train on some, and check the model on others.


class SortedReader(Reader):
    is_sorted = True
    _needs_classes = False

    @property
    def good(self) -> list[str]:
        return [c for c in self.labels.classes if self._how.options.is_good(c)]

    def sorted_images(self) -> SortedImages:
        splits = {
            name: SortedSplit(category_ids=one.category_ids, samples=one.samples, good=self.good)
            for name, one in self.labels.splits.items()
        }
        return SortedImages(classes=self.labels.classes, splits=splits)

    def _read_parts(self) -> tuple[str | None, list[Part]]:
        if not self._tree.images:
            self._tree.error("no-images", "", "There are no images here. Add some.")
            return None, []
        options = self._how.options
        labels = ImageLabels(self._tree, options, self._needs_classes)
        for folder, cause in labels.doubts():
            self._tree.error("ambiguous-folder", folder, f"{cause} {_DECIDE}")
        parts = folders.read(self._tree, labels, options)
        used = {p.categories[e.labels[0].category].name for p in parts for e in p.entries}
        final = set(filter(None, map(options.new_name, used)))
        if final and all(map(options.is_good, final)):
            self._refuse_signs_of_faults(labels, parts)
        elif (
            labels.has_class_rows and final <= _BINARY and not any(map(options.says_verdict, final))
        ):
            message = (
                f"Its classes are {' and '.join(sorted(final))}, and either could mean good parts. "
                "Name that one in `good_classes`, or if neither does, both in `faulty_classes`."
            )
            self._tree.error("no-good-class", labels.rows[0].origin, message)
        masks.report_orphans(self._tree, labels, self._tree.warn)
        return labels.format, parts

    def _refuse_signs_of_faults(self, labels: ImageLabels, parts: list[Part]) -> None:
        """Report whatever suggests that not all the images are good, as they would be taken."""
        tree = self._tree
        masks.report_orphans(tree, labels, tree.error)
        refuse_unread_labels(tree, "every image would count as a good part")
        unsorted = [e.file for e in entries_of(parts) if not labels.is_called_good(e.file)]
        named = [image for image in unsorted if has_faulty_word(stem_of(image))]
        if 0 < len(named) < len(unsorted):  # A word that they all have names the job.
            message = (
                f"{len(named):,} image(s) such as this are named as faulty parts are, but would "
                "count as good. Sort them all into folders such as good and bad."
            )
            tree.error("unread-labels", named[0], message)

    def _class_of(self, sample: Sample) -> str:
        return self.labels.classes[sample.annotations[0].label]

    def _count(self, split: str) -> Counter[str]:
        return Counter(map(self._class_of, self._split(split).samples))

    def _check_names(self) -> None:
        """Check the classes that settings name, and that no picture lies in two classes."""
        known = {name.casefold() for name in self.labels.classes}
        for setting in ("good_classes", "faulty_classes"):
            for name in getattr(self._how.options, setting):
                if name.casefold() not in known:
                    message = f"`{setting}` names {name!r}, which is no class. Check coach.yaml."
                    self._tree.error("unknown-class", "", message)
        samples = (sample for split in self.labels.splits.values() for sample in split.samples)
        alike = group_by(samples, lambda sample: self.hashes[sample.sha256]).values()
        mixed = (group for group in alike if len(set(map(self._class_of, group))) > 1)
        same = group_by(chain.from_iterable(mixed), pixels_sha256)
        train = self._split("train")
        for first, *others in same.values():
            if differing := [s for s in others if self._class_of(s) != self._class_of(first)]:
                message = (
                    f"The same picture is {differing[0].file_name}, in another class, so neither "
                    "is trained on. Remove the wrong one."
                )
                self._tree.warn("image-in-two-classes", first.file_name, message)
                train.samples = [s for s in train.samples if s not in (first, *others)]


class ClassReader(SortedReader):
    _needs_classes = True

    def _complete_splits(self) -> None:
        self._check_names()
        tree = self._tree
        counts = self._count("train")
        if len(counts) < 2:
            message = (
                "A classifier needs training images in at least two class folders, and this has "
                f"{len(counts)}. Add another, or for good parts alone, use `--model anomaly`."
            )
            tree.error("too-few-classes", "", message)
            return
        if len(self._count("valid")) < 2:
            self._hold_out()
        self._add_corrections(lambda names: "train" if len(names) == 1 else None)
        counts = self._count("train")
        scored = self._count("valid")
        if absent := [name for name in self.labels.classes if not counts[name]]:
            message = f"{', '.join(absent):.500} has no training images. Add some, or `ignore` it."
            tree.error("class-without-objects", "", message)
        if len(scored) < 2:
            message = (
                "There are too few images to score the model on two classes that it has not seen. "
                "Add images, so that each class has at least five."
            )
            tree.error("too-few-images", "", message)
        if tree.problems.errors:
            return
        if rare := [name for name in counts if counts[name] < 10 or scored[name] < 5]:
            names = ", ".join(rare)
            message = f"{names:.500} has under 10 images in train or 5 in valid. Add more."
            tree.warn("few-examples", "", message)
        (common, most), *_, (rarest, fewest) = counts.most_common()
        if most > _IMBALANCE * fewest:
            message = (
                f"{common} has {most} training images and {rarest} only {fewest}. Classes are "
                f"weighted alike, but more of {rarest} would help most."
            )
            tree.warn("imbalanced-classes", "", message)
        if not self.good:
            message = "Every verdict will be nok. If a class is good, name it in `good_classes`."
            tree.warn("no-good-class", "", message)
        elif len(self.good) == len(counts):
            message = "Every class is of good parts. Add faulty ones, or use `--model anomaly`."
            tree.error("too-few-classes", "", message)


class GoodPartsReader(SortedReader):
    """Train has only good parts. Faulty ones outside test join valid, and are cross-validated."""

    def _complete_splits(self) -> None:
        self._check_names()
        train = self._split("train")
        valid = self._split("valid")
        good = self.good
        if not good:
            message = (
                f"None of its classes ({', '.join(self.labels.classes):.300}) is known to hold "
                "good parts. Name it good, or list it in `good_classes`."
            )
            self._tree.error("no-good-class", "", message)
            return
        has_own = any(self._class_of(sample) in good for sample in valid.samples)
        valid.samples += [s for s in train.samples if self._class_of(s) not in good]
        train.samples = [s for s in train.samples if self._class_of(s) in good]
        count = len(train.samples)
        if count >= MIN_GOOD and not has_own:
            self._hold_out()
        self._add_corrections(self._split_for)
        if len(train.samples) < 2 or not any(self._class_of(s) in self.good for s in valid.samples):
            message = (
                f"It has {count} good image(s) to train on, too few different ones to hold any "
                f"out for validation. Add more: at least {MIN_GOOD}, and better 50."
            )
            self._tree.error("too-few-images", "", message)

    def _split_for(self, names: list[str]) -> Target | None:
        """Send a corrected good part to train, and a faulty one to valid."""
        if len(names) != 1:
            return None
        return "train" if self._how.options.is_good(names[0]) else "valid"
