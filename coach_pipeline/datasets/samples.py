"""Joins a part's labels to its images, in pixels, and counts what is odd about them."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import median_low

from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.datasets.checks.object_size import InputScale, is_too_small
from coach_pipeline.datasets.formats.parts import MAX_OBJECTS, Box, Entry, Label, Part
from coach_pipeline.datasets.formats.segmentation import bounds, read_mask
from coach_pipeline.datasets.index.image_facts import ImageFacts
from coach_pipeline.datasets.index.tree import Tree, folder_of, name_of, suffix_of
from coach_runtime.images.decoding import IMAGE_SUFFIXES

_NEARLY_ALL, _MOSTLY_INSIDE = 0.9, 0.8

_CHECK = "Check their labels"
_FLAWS = {
    "empty-box": ("cover none of their image and are left out of training", _CHECK),
    "box-outside-image": ("reach outside their image and are clipped for training", _CHECK),
    "doubled-box": ("repeat another exactly and are left out of training", "Remove them"),
    "small-objects": (
        "are too small or thin to be found at the model's input size",
        "Raise `image_size`",
    ),
}


class SampleReader:
    def __init__(
        self, tree: Tree, facts: Mapping[str, ImageFacts], input_scale: InputScale, bit_depth: int
    ) -> None:
        self._tree, self._facts, self._input_scale = tree, facts, input_scale
        self._bit_depth = bit_depth
        self._helpful_tiles: list[int] = []
        self._real_folder = lru_cache(None)(lambda folder: os.path.realpath(tree.root / folder))
        self._flaws: Counter[tuple[str, str, str]] = Counter()
        self._firsts: dict[tuple[str, str, str], Entry] = {}

    def read(self, part: Part, labels: Sequence[int | None]) -> Iterator[tuple[str, Sample]]:
        """Each sample, with its file."""
        shapes: Counter[str] = Counter()
        for entry in part.entries:
            if (facts := self._facts.get(entry.file)) and self._fits(entry, facts):
                annotations = tuple(
                    self._annotation(label, class_, entry, facts, part.is_normalised)
                    for label in entry.labels
                    if (class_ := labels[label.category]) is not None
                )
                entry.labels = []  # So that no polygon is held beside its mask.
                self._note_flaws(annotations, entry, facts, shapes)
                size, path = (facts.width, facts.height), self._real_path(entry.file)
                depth = None if facts.peak is None else min(self._bit_depth, facts.declared_bits)
                yield (
                    entry.file,
                    Sample(
                        entry.id, entry.file_name, path, facts.sha256, *size, annotations, depth
                    ),
                )
        self._report(part, shapes)

    def _real_path(self, file: str) -> str:
        path = f"{self._real_folder(folder_of(file))}/{name_of(file)}"
        return os.path.realpath(path) if os.path.islink(path) else path  # noqa: PTH114

    def _fits(self, entry: Entry, facts: ImageFacts) -> bool:
        width, height = entry.size_wh
        if (width or facts.width, height or facts.height) == (facts.width, facts.height):
            return True
        if suffix_of(entry.origin) in IMAGE_SUFFIXES:
            message = (
                f"This mask is {width} x {height}, but its image is {facts.width} x "
                f"{facts.height}. Save it again at the image's size."
            )
            self._tree.error("size-mismatch", entry.origin, message)
            return False
        self._tree.error(
            "size-mismatch",
            entry.file,
            f"Upright, it is {facts.width} x {facts.height}, but it was labelled as {width} x "
            f"{height}, so its boxes would be misplaced. Export the dataset again, with "
            "auto-orient on.",
        )
        return False

    def _annotation(
        self, label: Label, class_: int, entry: Entry, facts: ImageFacts, is_normalised: bool
    ) -> Annotation:
        box: Sequence[float] | None = label.box_xywh
        outline, mask = label.outline, None
        if is_normalised:
            box = box and _in_pixels(box, facts)
            if isinstance(outline, list):
                outline = [list(_in_pixels(one, facts)) for one in outline[:1]]
        if outline:
            try:
                mask = read_mask(outline, facts.width, facts.height)
            except ValueError as error:
                self._note(
                    entry, "bad-mask", f"keep their box and lose their mask, as {error}", _CHECK
                )
        left, top, width, height = box or bounds(outline, mask)
        if width < 0 or height < 0:
            self._note(
                entry, "swapped-corners", "have their corners swapped, and are put in order", _CHECK
            )
            left, top = min(left, left + width), min(top, top + height)
            width, height = abs(width), abs(height)
        return Annotation(class_, (left, top, width, height), label.crowd, mask)

    def _note_flaws(
        self,
        annotations: Sequence[Annotation],
        entry: Entry,
        facts: ImageFacts,
        shapes: Counter[str],
    ) -> None:
        seen: set[tuple[int, Box]] = set()
        size = (facts.width, facts.height)
        across, down = self._input_scale.scales(size)
        for annotation in annotations:
            left, top, width, height = box = annotation.box_xywh
            right, bottom, code = left + width, top + height, None
            if min(right, facts.width) <= max(left, 0) or min(bottom, facts.height) <= max(top, 0):
                code = "empty-box"
            elif (annotation.label, box) in seen:
                code = "doubled-box"
            elif min(left, top, facts.width - right, facts.height - bottom) < -1:
                code = "box-outside-image"
            elif across and is_too_small(annotation, across, down):
                code = "small-objects"
                self._helpful_tiles += filter(None, [self._input_scale.tile_for(annotation, size)])
            seen.add((annotation.label, box))
            if code == "box-outside-image":
                inside = (min(right, facts.width) - max(left, 0)) * (
                    min(bottom, facts.height) - max(top, 0)
                )
                shapes["far outside"] += inside < _MOSTLY_INSIDE * width * height
            if code:
                self._note(entry, code, *_FLAWS[code])
                shapes[code] += 1
            shapes["corners"] += (
                left < width <= facts.width + 1 and top < height <= facts.height + 1
            )
            shapes["shares"] += max(box) <= 1.01 and any(value % 1 for value in box)
        shapes["all"] += len(annotations)

    def _note(self, entry: Entry, code: str, flaw: str, fix: str) -> None:
        key = (code, flaw, fix)
        self._flaws[key] += 1
        self._firsts.setdefault(key, entry)

    def _report(self, part: Part, shapes: Counter[str]) -> None:
        most = max(_NEARLY_ALL * shapes["all"], 1)
        if shapes["shares"] >= most:
            message = "Its boxes look normalised, from 0 to 1. Write them in pixels."
            self._tree.error("boxes-look-normalised", part.origin, message)
        elif shapes["corners"] >= most and shapes["box-outside-image"] >= shapes["all"] / 10:
            message = "Its boxes look like two corners. Give each a width and a height instead."
            is_sure = shapes["far outside"] >= shapes["all"] / 10
            report = self._tree.error if is_sure else self._tree.warn
            report("boxes-look-like-corners", part.origin, message)
        elif (lost := shapes["empty-box"] + shapes["far outside"]) > max(shapes["all"] / 2, 1):
            message = (
                f"{lost:,} of its {shapes['all']:,} boxes are empty or lie well outside their "
                "image. Check that they are in this format's units and order, and were drawn on "
                "images of this size."
            )
            self._tree.error("most-boxes-lost", part.origin, message)
        for (code, flaw, fix), count in self._flaws.items():
            first = self._firsts[code, flaw, fix]
            if code == "small-objects" and 2 * len(self._helpful_tiles) >= count:
                fix = f"Cut the images up, with `tile_size: {median_low(self._helpful_tiles)}`"
            where = f" of {part.split}" if part.split else ""
            message = f"{count} object(s){where} {flaw}. {fix}; the first is in {first.file_name}."
            self._tree.warn(code, first.origin, message)
        self._flaws.clear()
        self._firsts.clear()
        self._helpful_tiles.clear()


def _in_pixels(values: Sequence[float], facts: ImageFacts) -> tuple[float, ...]:
    sides = (facts.width, facts.height)
    return tuple(round(value * sides[place % 2], 3) for place, value in enumerate(values))


def refuse_crowded(tree: Tree, parts: Sequence[Part]) -> None:
    for entry in (entry for part in parts for entry in part.entries):
        if len(entry.labels) > MAX_OBJECTS:
            message = f"{entry.file_name} has over {MAX_OBJECTS:,} objects. Cut the image up."
            tree.error("too-large", entry.origin, message)
            entry.labels = []
