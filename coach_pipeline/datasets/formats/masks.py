"""Labels as mask images. Each connected region is an object."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from coach_pipeline.datasets.formats.parts import MAX_OBJECTS, Entry, Label, Part, PartsBuilder
from coach_pipeline.datasets.index.image_facts import MAX_MEGABYTES
from coach_pipeline.datasets.index.names import (
    IMAGE_FOLDERS,
    class_folders,
    is_in_good_folder,
    split_of_folder,
)
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    name_of,
    suffix_of,
    without_suffix,
)
from coach_runtime.images.masks import components, encode_window

Pixels = NDArray[np.bool_]

_WORD = r"masks?|labels?|gt|seg|segmentations?|annotations?|ground[-_ ]?truths?"
_FOLDER = re.compile(_WORD)
_ENDING = re.compile(rf"[-_. ]({_WORD})$")
_LOSSLESS = (".png", ".bmp", ".tif", ".tiff")
_COLOUR = 1 << 24  # Set in the value of a pixel that is not grey.
_MAX_SHADES = 12  # In one mask. With more, its edges are soft.
_MAX_INDEX = 200  # Up to this, grey levels are the numbers of classes, however many there are.


def find_masks(tree: Tree) -> dict[str, str | None]:
    """Return each mask, with its image if it has one."""
    images = defaultdict[tuple[str, ...], list[str]](list)
    masks = {}
    for file in tree.images:
        key, is_marked = _key(file)
        if is_marked and suffix_of(file) in _LOSSLESS:
            masks[file] = key
        else:
            images[key].append(file)
    marked = set(masks.values())
    for key, twins in images.items():  # As part.png beside part.jpg.
        pngs = [file for file in twins if suffix_of(file) == ".png"]
        if len(twins) == 2 and len(pngs) == 1 and key not in marked:
            twins.remove(pngs[0])
            masks[pngs[0]] = key
    # MVTec AD has ground_truth/crack/ for test/crack/.
    found = {
        mask: images.get(key) or images.get((*key[:-2], "test", *key[-2:]))
        for mask, key in masks.items()
    }
    if not any(found.values()):  # Then they are pictures of labels, or of masks.
        return {}
    return {mask: twins[0] if twins else None for mask, twins in found.items()}


def read(tree: Tree, masks: dict[str, str | None]) -> list[Part]:
    masks_of = defaultdict[str, list[str]](list)
    for mask, image in masks.items():
        if image:
            masks_of[image].append(mask)
        else:
            tree.error("missing-image", mask, "This mask has no image. Restore it, or remove this.")
    builder = PartsBuilder()
    for image in (image for image in tree.images if image not in masks):
        entry = Entry("", name_of(image), image, next(iter(masks_of[image]), image))
        for mask in masks_of[image]:
            for value, where in read_regions(tree, mask, entry):
                entry.labels += _objects(where, value)
        builder.entries[split_of_folder(folder_of(image))].append(entry)

    entries = [entry for some in builder.entries.values() for entry in some]
    if bare := [e.file for e in entries if e.origin == e.file and not is_in_good_folder(e.file)]:
        message = (
            f"{len(bare)} image(s) such as this have no mask, and count as good parts. Add "
            "their masks, or move them to a folder named good."
        )
        tree.warn("images-without-masks", bare[0], message)
    _name_classes([entry for entry in entries if entry.labels], builder)
    return builder.build()


def read_regions(tree: Tree, mask: str, entry: Entry) -> Iterator[tuple[int, Pixels]]:
    """Yield each value that marks something in a mask, and where. The entry gets its size."""
    pixels = _read_values(tree, mask)
    if pixels is None:
        return
    entry.size_wh = pixels.shape[1], pixels.shape[0]
    values = np.unique(pixels[pixels > 0]).tolist()
    if len(values) <= _MAX_SHADES or values[-1] <= _MAX_INDEX:
        yield from ((value, pixels == value) for value in values)
    elif values[-1] & _COLOUR:
        message = (
            f"It has {len(values):,} colours, so it is no mask. Give each class one colour on "
            "black, or move it away from the image of the same name."
        )
        tree.error("bad-mask", mask, message)
    else:
        if not tree.problems.counts["soft-masks"]:
            message = "Masks such as this have soft edges, and are cut at half their brightness."
            tree.warn("soft-masks", mask, message)
        yield 255, pixels > values[-1] / 2


def _key(file: str) -> tuple[tuple[str, ...], bool]:
    """Return what an image and its mask share, and whether the name says that this is the mask."""
    *folders, stem = folded(without_suffix(file)).split("/")
    own = [f for f in folders if not _FOLDER.fullmatch(f)]
    key = (*(f for f in own if f not in IMAGE_FOLDERS), _ENDING.sub("", stem))
    return key, len(own) < len(folders) or key[-1] != stem


def _read_values(tree: Tree, file: str) -> NDArray[np.int32] | None:
    """Return one number for each pixel: its grey level or its colour. Background is 0."""
    content = tree.read_bytes(file, MAX_MEGABYTES)
    if content is None:
        return None
    try:
        with Image.open(io.BytesIO(content), formats=("PNG", "BMP", "TIFF")) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "it is no PNG, BMP or TIFF" if "identify" in str(error) else error
        message = f"This mask cannot be read: {reason}. Restore it."
        tree.error("unreadable-annotations", file, message)
        return None
    if image.mode.startswith("I"):
        return np.asarray(image, np.int32)
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    values = red.astype(np.int32)
    is_grey = (red == green) & (green == blue)
    if not is_grey.all():
        colours = _COLOUR | values << 16 | green.astype(np.int32) << 8 | blue
        values = np.where(is_grey, values, colours)
    return np.where(alpha, values, 0) if values.any() or alpha.all() else alpha.astype(np.int32)


def _objects(where: Pixels, value: int) -> Iterator[Label]:
    size = where.shape[1], where.shape[0]
    for left, top, mask in islice(components(where), MAX_OBJECTS + 1):
        box = left, top, mask.shape[1], mask.shape[0]
        yield Label(value, box, encode_window(mask, (left, top), size))


def _name_classes(entries: list[Entry], builder: PartsBuilder) -> None:
    """Replace each label's pixel value with a class. With only one value, folders name them."""
    folders = class_folders(entry.file for entry in entries)
    values = {label.category for entry in entries for label in entry.labels}
    for entry in entries:
        for label in entry.labels:
            if len(values) == 1:
                name = folders[folder_of(entry.file)] or "defect"
            elif label.category & _COLOUR:
                name = f"colour_{label.category ^ _COLOUR:06x}"
            else:
                name = f"class_{label.category}"
            label.category = builder.category(name)
