"""Finds the masks that are picture files, and reads their pixels."""

import io
import re
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from coach_pipeline.datasets.index.image_facts import MAX_MEGABYTES
from coach_pipeline.datasets.index.names import IMAGE_FOLDERS
from coach_pipeline.datasets.index.tree import Tree, folded, suffix_of, without_suffix

_WORD = r"masks?|labels?|gt|seg|segmentations?|annotations?|ground[-_ ]?truths?"
_FOLDER, _ENDING = re.compile(_WORD), re.compile(rf"[-_. ]({_WORD})$")
COLOUR = 1 << 24  # Set in the value of a pixel that is not grey.
_LOSSLESS, _FORMATS = (".png", ".bmp", ".tif", ".tiff"), ("PNG", "BMP", "TIFF")


def _key(file: str) -> tuple[tuple[str, ...], bool]:
    """What an image and its mask share, and whether the name says that this is the mask."""
    *folders, stem = folded(without_suffix(file)).split("/")
    own = [f for f in folders if not _FOLDER.fullmatch(f)]
    key = (*(f for f in own if f not in IMAGE_FOLDERS), _ENDING.sub("", stem))
    return key, len(own) < len(folders) or key[-1] != stem


def find_masks(tree: Tree) -> dict[str, str | None]:
    """Each mask, with its image if it has one."""
    images, masks = defaultdict[tuple[str, ...], list[str]](list), {}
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


def read_values(tree: Tree, file: str) -> NDArray[np.int32] | None:
    """One number for each pixel: its grey level or its colour. Background is 0."""
    if (content := tree.read_bytes(file, MAX_MEGABYTES)) is None:
        return None
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = "it is no PNG, BMP or TIFF" if "identify" in str(error) else error
        tree.error(
            "unreadable-annotations", file, f"This mask cannot be read: {reason}. Restore it."
        )
        return None
    if image.mode.startswith("I"):
        return np.asarray(image, np.int32)
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    values = red.astype(np.int32)
    if not (is_grey := (red == green) & (green == blue)).all():
        values = np.where(
            is_grey, values, COLOUR | values << 16 | green.astype(np.int32) << 8 | blue
        )
    return np.where(alpha, values, 0) if values.any() or alpha.all() else alpha.astype(np.int32)
