"""Labels as folders: each image has one class, as a box over all of it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping

from coach_pipeline.datasets.formats import parts
from coach_pipeline.datasets.formats.mask_files import find_masks, read_values
from coach_pipeline.datasets.formats.masks import regions
from coach_pipeline.datasets.formats.parts import Category, Entry, Label, Part
from coach_pipeline.datasets.index.names import class_folders, split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of
from coach_runtime.images.masks import encode_mask

GOOD = "good"  # The class of images in a dataset that has no class folders.
_WHOLE = (0.0, 0.0, 1.0, 1.0)


def read(tree: Tree, good: Collection[str], is_kept: Callable[[str], object]) -> list[Part]:
    masks = find_masks(tree)
    folders = class_folders((image for image in tree.images if image not in masks), good)
    return parts_of(tree, folders, is_kept, masks)


def parts_of(
    tree: Tree,
    folders: Mapping[str, str],
    is_kept: Callable[[str], object] = bool,
    masks: Mapping[str, str | None] | None = None,
) -> list[Part]:
    """`folders` gives each folder's class, and `masks` each mask's image."""
    masks = masks or {}
    mask_of = {image: mask for mask, image in masks.items() if image}
    images = [image for image in tree.images if image not in masks]
    try:
        names = {folder: name and parts.class_name(name) for folder, name in folders.items()}
    except ValueError as error:
        tree.error("not-a-class", "", f"{error}. Rename that folder.")
        return []
    if not any(names.values()):
        names = dict.fromkeys(names, GOOD)
    if loose := [image for image in images if not names[folder_of(image)]]:
        message = f"{len(loose)} image(s) such as this are in no class folder. Move them into one."
        tree.warn("unlisted-images", loose[0], message)

    classes, entries = (
        sorted(set(names.values()) - {""}),
        defaultdict[str | None, list[Entry]](list),
    )
    for image in images:
        name = names[folder_of(image)]
        if not (name and is_kept(name)):
            continue
        label = Label(classes.index(name), _WHOLE)
        entry = Entry(image, image, image, mask_of.get(image, image), labels=[label])
        if image in mask_of and (pixels := read_values(tree, entry.origin)) is not None:
            entry.size_wh = pixels.shape[1], pixels.shape[0]
            if found := [where for _, where in regions(tree, entry.origin, pixels)]:
                label.outline = encode_mask(sum(found[1:], found[0]))
        entries[split_of_folder(folder_of(image))].append(entry)
    categories = [Category(id_, name) for id_, name in enumerate(classes, start=1)]
    return [
        Part(split, split or "", categories, e, is_normalised=True, has_own_ids=False)
        for split, e in entries.items()
    ]
