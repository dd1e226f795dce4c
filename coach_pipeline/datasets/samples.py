"""Joins labels to their images, notes flawed boxes, and chooses a scale for deep images."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from statistics import median_low

from coach_pipeline.contract.labels import Annotation, Sample
from coach_pipeline.datasets.formats.parts import MAX_OBJECTS, Box, Entry, Label, Part, entries_of
from coach_pipeline.datasets.formats.shapes import bounds, read_mask
from coach_pipeline.datasets.index.image_facts import ImageFacts
from coach_pipeline.datasets.index.tree import Tree, folder_of, name_of, suffix_of
from coach_runtime.images.decoding import FULL_DEPTH, IMAGE_SUFFIXES
from coach_runtime.images.masks import mask_area

_NEARLY_ALL, _MOSTLY_INSIDE = 0.9, 0.8
_MIN_AREA, _MIN_THICKNESS = 64, 2  # A box's, in pixels of the model's input.
_MIN_MASK_THICKNESS = 0.5  # Below this, a line fades into its background.
_MARGIN = 2  # A proposed tile shows the object this many times larger than it must be.
_MIN_TILES = 1.5  # Along the longer side. For less, a larger input is the cheaper cure.
_ROUND_TO = 64
_CAMERA_DEPTHS = (8, 10, 12, 14, FULL_DEPTH)
_BLACK_BITS = 4  # An image whose brightest value lacks so many bits comes out under 16 of 255.

_CHECK = "Check their labels"
_ENLARGE = "Raise `image_size`"
_FLAWS = {
    "empty-box": ("cover none of their image and are left out of training", _CHECK),
    "box-outside-image": ("reach outside their image and are clipped for training", _CHECK),
    "doubled-box": ("repeat another exactly and are left out of training", "Remove them"),
    "small-objects": ("are too small or thin to be found at the model's input size", _ENLARGE),
    "swapped-corners": ("have their corners swapped, and are put in order", _CHECK),
}


class SampleReader:
    def __init__(
        self,
        tree: Tree,
        facts: Mapping[str, ImageFacts],
        input_size: int | None,
        tile_size: int | None,
        bit_depth: int,
    ) -> None:
        self._tree = tree
        self._facts = facts
        self._input_size = input_size or 0
        self._tile_size = tile_size or math.inf
        self._bit_depth = bit_depth
        self._helpful_tiles: list[int] = []
        self._real_folder = lru_cache(None)(lambda folder: os.path.realpath(tree.root / folder))
        self._flaws = defaultdict[tuple[str, str, str], list[Entry]](list)  # By code, flaw and fix.

    def read(self, part: Part, labels: Sequence[int | None]) -> Iterator[tuple[str, Sample]]:
        """Yield each sample, with its file."""
        shapes: Counter[str] = Counter()
        for entry in part.entries:
            facts = self._facts.get(entry.file)
            if not (facts and self._fits(entry, facts)):
                continue
            annotations = tuple(
                self._annotation(label, class_, entry, facts, part.is_normalised)
                for label in entry.labels
                if (class_ := labels[label.category]) is not None
            )
            entry.labels = []  # So that no polygon is held beside its mask.
            self._note_flaws(annotations, entry, facts, shapes)
            image = self._real_path(entry.file), facts.sha256, facts.width, facts.height
            depth = None if facts.peak is None else min(self._bit_depth, facts.declared_bits)
            yield entry.file, Sample(entry.id, entry.file_name, *image, annotations, depth)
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
        outline = label.outline
        mask = None
        if is_normalised:
            box = box and _in_pixels(box, facts)
            if isinstance(outline, list):
                outline = [list(_in_pixels(one, facts)) for one in outline[:1]]
        if outline:
            try:
                mask = read_mask(outline, facts.width, facts.height)
            except ValueError as error:
                flaw = f"keep their box and lose their mask, as {error}"
                self._flaws["bad-mask", flaw, _CHECK].append(entry)
        left, top, width, height = box or bounds(outline, mask)
        if width < 0 or height < 0:
            self._note(entry, "swapped-corners")
            left = min(left, left + width)
            top = min(top, top + height)
            width = abs(width)
            height = abs(height)
        return Annotation(class_, (left, top, width, height), label.crowd, mask)

    def _note_flaws(
        self, objects: Sequence[Annotation], entry: Entry, facts: ImageFacts, shapes: Counter[str]
    ) -> None:
        seen: set[tuple[int, Box]] = set()
        size = (facts.width, facts.height)
        # The scales to the model's input, or 0 if it is unknown.
        across, down = (self._input_size / min(side, self._tile_size) for side in size)
        for annotation in objects:
            left, top, width, height = box = annotation.box_xywh
            right = left + width
            bottom = top + height
            visible_width = min(right, facts.width) - max(left, 0)
            visible_height = min(bottom, facts.height) - max(top, 0)
            code = None
            if visible_width <= 0 or visible_height <= 0:
                code = "empty-box"
            elif (annotation.label, box) in seen:
                code = "doubled-box"
            elif min(left, top, facts.width - right, facts.height - bottom) < -1:
                code = "box-outside-image"
                if visible_width * visible_height < _MOSTLY_INSIDE * width * height:
                    shapes["far outside"] += 1
            elif across and _is_too_small(annotation, across, down):
                code = "small-objects"
                self._helpful_tiles += filter(None, [self._tile_for(annotation, size)])
            seen.add((annotation.label, box))
            if code:
                self._note(entry, code)
                shapes[code] += 1
            if left < width <= facts.width + 1 and top < height <= facts.height + 1:
                shapes["corners"] += 1
            if max(box) <= 1.01 and any(value % 1 for value in box):
                shapes["shares"] += 1
        shapes["all"] += len(objects)

    def _tile_for(self, annotation: Annotation, size_wh: tuple[int, int]) -> int | None:
        """Return a tile size at which it would show well, if the image is large enough to cut."""
        width, height = annotation.box_xywh[2:]
        scale = _MARGIN * max(
            math.sqrt(_MIN_AREA / (width * height)),
            _MIN_THICKNESS / min(width, height),
            _MIN_MASK_THICKNESS / _thickness(annotation),
        )
        tile = max(int(self._input_size / scale) // _ROUND_TO * _ROUND_TO, self._input_size)
        return tile if tile < self._tile_size and tile * _MIN_TILES <= max(size_wh) else None

    def _note(self, entry: Entry, code: str) -> None:
        self._flaws[code, *_FLAWS[code]].append(entry)

    def _report(self, part: Part, shapes: Counter[str]) -> None:
        most = max(_NEARLY_ALL * shapes["all"], 1)
        lost = shapes["empty-box"] + shapes["far outside"]
        if shapes["shares"] >= most:
            message = "Its boxes look normalised, from 0 to 1. Write them in pixels."
            self._tree.error("boxes-look-normalised", part.origin, message)
        elif shapes["corners"] >= most and shapes["box-outside-image"] >= shapes["all"] / 10:
            message = "Its boxes look like two corners. Give each a width and a height instead."
            is_sure = shapes["far outside"] >= shapes["all"] / 10
            report = self._tree.error if is_sure else self._tree.warn
            report("boxes-look-like-corners", part.origin, message)
        elif lost > max(shapes["all"] / 2, 1):
            message = (
                f"{lost:,} of its {shapes['all']:,} boxes are empty or lie well outside their "
                "image. Check that they are in this format's units and order, and were drawn on "
                "images of this size."
            )
            self._tree.error("most-boxes-lost", part.origin, message)
        for (code, flaw, fix), entries in self._flaws.items():
            first = entries[0]
            count = len(entries)
            if code == "small-objects" and 2 * len(self._helpful_tiles) >= count:
                fix = f"Cut the images up, with `tile_size: {median_low(self._helpful_tiles)}`"
            where = f" of {part.split}" if part.split else ""
            message = f"{count} object(s){where} {flaw}. {fix}; the first is in {first.file_name}."
            self._tree.warn(code, first.origin, message)
        self._flaws.clear()
        self._helpful_tiles.clear()


def _in_pixels(values: Sequence[float], facts: ImageFacts) -> tuple[float, ...]:
    sides = (facts.width, facts.height)
    return tuple(round(value * sides[place % 2], 3) for place, value in enumerate(values))


def refuse_crowded(tree: Tree, parts: Sequence[Part]) -> None:
    for entry in entries_of(parts):
        if len(entry.labels) > MAX_OBJECTS:
            message = f"{entry.file_name} has over {MAX_OBJECTS:,} objects. Cut the image up."
            tree.error("too-large", entry.origin, message)
            entry.labels = []


def _is_too_small(annotation: Annotation, across: float, down: float) -> bool:
    width = annotation.box_xywh[2] * across
    height = annotation.box_xywh[3] * down
    if width * height < _MIN_AREA or min(width, height) < _MIN_THICKNESS:
        return True
    scale = min(across, down)
    return scale < _MIN_MASK_THICKNESS and _thickness(annotation) * scale < _MIN_MASK_THICKNESS


def _thickness(annotation: Annotation) -> float:
    """Measure it by the mask, since a thin, slanting scratch has a large box."""
    area = mask_area(annotation.mask) if annotation.mask else 0
    return area / math.hypot(*annotation.box_xywh[2:]) if area else math.inf


def camera_depth(peak: int) -> int:
    """Return the fewest bits that cameras give, and that hold this value."""
    return next(bits for bits in _CAMERA_DEPTHS if peak >> bits == 0)


def choose_bit_depth(
    tree: Tree, facts: Mapping[str, ImageFacts], trained: Collection[str], setting: int | None
) -> int:
    """Choose the setting, or what the files declare, or the training images' range, and say so."""
    peaks = {file: one.peak for file, one in facts.items() if one.peak is not None}
    if not peaks:
        return FULL_DEPTH
    own = {file: peak for file, peak in peaks.items() if file in trained} or peaks
    brightest = max(own, key=own.__getitem__)
    declared = max(facts[file].declared_bits for file in own)
    if setting:
        depth = setting
        source = "as `bit_depth` says"
    elif declared < FULL_DEPTH:
        depth = declared
        source = "as the files declare"
    else:
        depth = camera_depth(own[brightest])
        source = (
            f"since the brightest training value is {own[brightest]:,}, in this one. If the camera "
            "gives more, set `bit_depth`"
        )
    message = f"{len(peaks):,} 16-bit image(s) are read as having {depth} bits, {source}."
    tree.warn("bit-depth", brightest, message)

    lacking = [min(depth, facts[f].declared_bits) - peak.bit_length() for f, peak in own.items()]
    if median_low(lacking) >= _BLACK_BITS and depth > 8:
        is_sure = setting or declared < FULL_DEPTH
        (tree.warn if is_sure else tree.error)(
            "dark-images",
            brightest,
            f"At {depth} bits, most 16-bit images come out almost black, though this one reaches "
            f"{own[brightest]:,}. Set `bit_depth` to the camera's, such as 12 for Mono12.",
        )
    if clipped := [file for file, peak in peaks.items() if peak >> depth]:
        message = (
            f"{len(clipped):,} image(s) such as this have values past {depth} bits, which are "
            "clipped to white. Raise `bit_depth`."
        )
        tree.warn("clipped-images", clipped[0], message)
    return depth
