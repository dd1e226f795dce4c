"""Labels as mask images. Each connected region is an object."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.datasets.formats import parts
from coach_pipeline.datasets.formats.mask_files import COLOUR, read_values
from coach_pipeline.datasets.formats.parts import MAX_OBJECTS, ClassNames, Entry, Label, Part
from coach_pipeline.datasets.index.names import class_folders, is_in_good_folder, split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of, name_of
from coach_runtime.images.masks import components, encode_window

DEFECT = "defect"
_MAX_SHADES = 12  # In one mask. With more, its edges are soft.
_MAX_INDEX = 200  # Up to this, grey levels are the numbers of classes, however many there are.
Pixels = NDArray[np.bool_]


def read(tree: Tree, masks: dict[str, str | None]) -> list[Part]:
    of_image = defaultdict[str, list[str]](list)
    for mask, image in masks.items():
        if image:
            of_image[image].append(mask)
        else:
            tree.error("missing-image", mask, "This mask has no image. Restore it, or remove this.")
    images = [image for image in tree.images if image not in masks]
    entries, values = defaultdict[str | None, list[Entry]](list), dict[int, int]()
    for image in images:
        entry = Entry("", name_of(image), image, next(iter(of_image[image]), image))
        for mask in of_image[image]:
            if (pixels := read_values(tree, mask)) is not None:
                entry.size_wh = pixels.shape[1], pixels.shape[0]
                for value, where in regions(tree, mask, pixels):
                    entry.labels += _objects(where, values.setdefault(value, len(values)))
        entries[split_of_folder(folder_of(image))].append(entry)

    every = [entry for found in entries.values() for entry in found]
    _warn_of_bare(tree, [entry.file for entry in every if entry.origin == entry.file])
    return _name_classes([entry for entry in every if entry.labels], list(values)).parts(entries)


def regions(tree: Tree, file: str, pixels: NDArray[np.int32]) -> Iterator[tuple[int, Pixels]]:
    """Each value that marks something, and where."""
    values = np.unique(pixels[pixels > 0]).tolist()
    if len(values) <= _MAX_SHADES or values[-1] <= _MAX_INDEX:
        yield from ((value, pixels == value) for value in values)
    elif values[-1] & COLOUR:
        message = (
            f"It has {len(values):,} colours, so it is no mask. Give each class one colour on "
            "black, or move it away from the image of the same name."
        )
        tree.error("bad-mask", file, message)
    else:
        if not tree.problems.counts["soft-masks"]:
            message = "Masks such as this have soft edges, and are cut at half their brightness."
            tree.warn("soft-masks", file, message)
        yield 255, pixels > values[-1] / 2


def _objects(where: Pixels, category: int) -> Iterator[Label]:
    size = where.shape[1], where.shape[0]
    for left, top, mask in islice(components(where), MAX_OBJECTS + 1):
        box = left, top, mask.shape[1], mask.shape[0]
        yield Label(category, box, encode_window(mask, (left, top), size))


def _name_classes(labelled: list[Entry], values: list[int]) -> ClassNames:
    """By value. Black and white masks take their folder's name, if there are several."""
    folders = class_folders(entry.file for entry in labelled)

    def name(entry: Entry, value: int) -> str:
        if len(values) == 1:
            return parts.class_name(folders[folder_of(entry.file)] or DEFECT)
        return f"colour_{value ^ COLOUR:06x}" if value & COLOUR else f"class_{value}"

    names = ClassNames()
    for entry in labelled:
        for label in entry.labels:
            label.category = names.place(name(entry, values[label.category]))
    return names


def _warn_of_bare(tree: Tree, images: list[str]) -> None:
    if doubtful := [f for f in images if not is_in_good_folder(f)]:
        message = (
            f"{len(doubtful)} image(s) such as this have no mask, and count as good parts. Add "
            "their masks, or move them to a folder named good."
        )
        tree.warn("images-without-masks", doubtful[0], message)
