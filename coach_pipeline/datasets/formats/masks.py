"""Labels as masks, in image files or a table's run lengths. Each connected region is an object."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np

from coach_pipeline.datasets.formats import mask_pixels
from coach_pipeline.datasets.formats.image_labels import ImageLabels
from coach_pipeline.datasets.formats.mask_names import is_background, read_names
from coach_pipeline.datasets.formats.mask_pixels import COLOUR, Mask, NotAMask, Pixels
from coach_pipeline.datasets.formats.parts import MAX_OBJECTS, Entry, Label, Part, PartsBuilder
from coach_pipeline.datasets.formats.run_lengths import RunLengthReader
from coach_pipeline.datasets.index.image_facts import MAX_MEGABYTES
from coach_pipeline.datasets.index.tree import Tree, name_of, spread
from coach_runtime.images.masks import components, encode_window

Kind = int | str  # A pixel's value, or a class's name.

DEFAULT_CLASS = "defect"
_SAMPLES = 20
_NEARLY_BLACK = 8


def read(tree: Tree, labels: ImageLabels) -> list[Part]:
    report_orphans(tree, labels, tree.error)
    reader = MaskReader(tree, labels)
    builder = PartsBuilder()
    objects: list[tuple[Kind, str, Label]] = []
    for image in labels.images:
        if labels.has_marks(image) or labels.is_good_unless_marked(image):
            entry = Entry("", name_of(image), image, image)
            for kind, where in reader.regions(entry):
                found = list(_objects(where))
                objects += [(kind, image, label) for label in found]
                entry.labels += found
            builder.entries[labels.split_of(image)].append(entry)
    report_unmarked(tree, labels)

    kinds = reader.merged_kinds(Counter(kind for kind, _, _ in objects))
    values = {kind for kind in kinds.values() if isinstance(kind, int)}
    has_class_folders = len({labels.classes[image] for _, image, _ in objects}) > 1
    for kind, image, label in objects:
        name = kinds[kind]
        if isinstance(name, int) and len(values) > 1:
            name = f"colour_{name ^ COLOUR:06x}" if name & COLOUR else f"class_{name}"
        elif isinstance(name, int):
            name = (has_class_folders and labels.classes[image]) or DEFAULT_CLASS
        label.category = builder.category(name)
    return builder.build()


def report_orphans(
    tree: Tree, labels: ImageLabels, report: Callable[[str, str, str], None]
) -> None:
    """Report each mask that has no image, or several, unless that has been done."""
    for mask in sorted(labels.masks.orphans.keys() - tree.opened):
        if images := labels.masks.orphans[mask]:
            message = (
                f"This mask could be of {' or '.join(images)}. Put it in a folder like theirs."
            )
            report("ambiguous-image", mask, message)
        else:
            message = "This mask has no image of its name. Rename it, or list it under `exclude`."
            report("missing-image", mask, message)
        tree.opened.add(mask)


def report_unmarked(tree: Tree, labels: ImageLabels) -> None:
    """Say which images count as good parts only because they have no mask file."""
    bare = [
        image
        for image in labels.images
        if labels.masks.owners and not labels.has_marks(image)
        if labels.is_good_unless_marked(image) and not labels.is_called_good(image)
    ]
    if bare:
        message = (
            f"{len(bare)} image(s) such as this have no mask, and count as good parts. Add "
            "their masks, or move them to a folder named good."
        )
        tree.warn("images-without-masks", bare[0], message)


class MaskReader:
    """Reads all of a dataset's masks by one background, and one list of names."""

    def __init__(self, tree: Tree, labels: ImageLabels) -> None:
        self._tree = tree
        self._labels = labels
        self._run_lengths = RunLengthReader(tree, labels.rows)
        files = list(labels.masks.owners)
        self._names = read_names(tree) if files else {}
        self._background = self._find_background(files)
        self._solid: set[int] = set()
        self._has_soft_edges = False
        # With one such name, it is only the folder of all the masks.
        self._has_class_names = len({one.class_name for one in labels.masks.owners.values()}) > 1

    def regions(self, entry: Entry) -> Iterator[tuple[Kind, Pixels]]:
        """Yield what an image's masks mark, and where. The entry gets their size, and a file."""
        for row in self._labels.runs_of.get(entry.file, ()):
            entry.origin = row.origin
            if (where := self._run_lengths.read(row)) is not None:
                yield row.class_name or 0, where
        for file in self._labels.masks_of.get(entry.file, ()):
            name = self._labels.masks.owners[file].class_name if self._has_class_names else ""
            for value, where in self._read_regions(file, entry).items():
                yield name or self._names.get(value, value), where

    def merged_kinds(self, counts: Counter[Kind]) -> dict[Kind, Kind]:
        """Return what each kind counts as. Soft masks have no class that is never solid."""
        kinds: dict[Kind, Kind] = {kind: kind for kind in counts}
        values = [kind for kind, _ in counts.most_common() if isinstance(kind, int)]
        solid = [value for value in values if value in self._solid] or values[:1]
        for value in set(values) - set(solid) if self._has_soft_edges else ():
            kinds[value] = solid[mask_pixels.contrast(np.array(solid), value).argmin()]
        return kinds

    def _read_regions(self, file: str, entry: Entry) -> dict[int, Pixels]:
        mask = self._decode(file)
        if not mask:
            return {}
        size = mask.values.shape[1], mask.values.shape[0]
        if entry.size_wh not in ((None, None), size):
            message = f"This mask is of another size than {entry.origin}. Save them at the image's."
            self._tree.error("size-mismatch", file, message)
            return {}
        entry.size_wh = size
        entry.origin = file
        try:
            regions = mask_pixels.find_regions(mask, self._background, self._names)
        except NotAMask as error:
            self._tree.error("bad-mask", file, str(error))
            return {}
        self._solid.update(regions.solid)
        self._has_soft_edges |= regions.is_soft
        if regions.is_soft:
            cause = "are JPEG files" if mask.is_lossy else "have soft edges"
            self._say_once("soft-masks", file, f"{cause}, and are cut at half their brightness")
        if regions.has_rims:
            self._say_once(
                "mask-rims", file, "have a void rim (255) around objects. It is no class"
            )
        return regions.where

    def _decode(self, file: str, is_quiet: bool = False) -> Mask | None:
        tree = self._tree.silent() if is_quiet else self._tree
        content = tree.read_bytes(file, MAX_MEGABYTES)
        try:
            return None if content is None else mask_pixels.decode_mask_file(content)
        except NotAMask as error:
            tree.error("unreadable-annotations", file, str(error))
            return None

    def _find_background(self, files: list[str]) -> int:
        """Return black, unless the names say otherwise, or most masks' borders have one value."""
        named = [value for value, name in self._names.items() if is_background(name)]
        borders = Counter[int]()
        sample = spread(files, _SAMPLES)
        for mask in filter(None, (self._decode(file, is_quiet=True) for file in sample)):
            value, share = mask_pixels.border_value(mask.values)
            if not mask.values.any():
                return 0
            is_black = share <= 0.5 or (mask.is_lossy and value < _NEARLY_BLACK)
            borders[0 if is_black else value] += 1
        value, count = borders.most_common(1)[0] if borders else (0, 0)
        if not value or count < 0.75 * borders.total():
            return min(named, default=0)
        # Masks that are all of one value mark whole images.
        masks = filter(None, (self._decode(file, is_quiet=True) for file in files))
        if not any((mask.values != value).any() for mask in masks):
            return 0
        shown = f"the colour {value ^ COLOUR:06x}" if value & COLOUR else f"the grey level {value}"
        self._say_once("mask-background", files[0], f"have {shown} as their background, not black")
        return value

    def _say_once(self, code: str, file: str, finding: str) -> None:
        if not self._tree.problems.counts[code]:
            self._tree.warn(code, file, f"Masks such as this {finding}.")


def _objects(where: Pixels) -> Iterator[Label]:
    size = where.shape[1], where.shape[0]
    for left, top, mask in islice(components(where), MAX_OBJECTS + 1):
        box = left, top, mask.shape[1], mask.shape[0]
        yield Label(0, box, encode_window(mask, (left, top), size))
