"""From class folders to images in their splits, with all that is wrong with them."""

from collections import Counter
from itertools import chain

from coach_pipeline.contract.labels import Sample, SortedImages, SortedSplit
from coach_pipeline.datasets.checks.duplicates import pixels_sha256
from coach_pipeline.datasets.corrections import Target
from coach_pipeline.datasets.formats import folders
from coach_pipeline.datasets.formats.masks import find_masks
from coach_pipeline.datasets.formats.parts import Part
from coach_pipeline.datasets.index.names import class_folders, is_good_name
from coach_pipeline.datasets.index.tree import group_by
from coach_pipeline.datasets.reading import Reader

_IMBALANCE = 10
MIN_GOOD = 6  # To train on some, and check the model on others.


class SortedReader(Reader):
    @property
    def good(self) -> list[str]:
        return [c for c in self.labels.classes if is_good_name(c, self._how.options.good_classes)]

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
        masks = find_masks(self._tree)
        images = (image for image in self._tree.images if image not in masks)
        classes = class_folders(images, options.good_classes)
        return "folders", folders.read(self._tree, classes, masks, options.new_name)

    def _class_of(self, sample: Sample) -> str:
        return self.labels.classes[sample.annotations[0].label]

    def _count(self, split: str) -> Counter[str]:
        return Counter(map(self._class_of, self._split(split).samples))

    def _check_names(self) -> None:
        """Check the user's good classes, and that no picture lies in two classes."""
        known = {name.casefold() for name in self.labels.classes}
        for name in (n for n in self._how.options.good_classes if n.casefold() not in known):
            message = f"`good_classes` names {name!r}, which is no class folder. Check coach.yaml."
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
        if "valid" not in self.labels.splits:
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
                f"None of its folders ({', '.join(self.labels.classes):.300}) is known to hold "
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
        return "train" if is_good_name(names[0], self._how.options.good_classes) else "valid"
