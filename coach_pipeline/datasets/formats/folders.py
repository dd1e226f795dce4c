"""Labels as folders: each image has one class, as a box over all of it."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from coach_pipeline.datasets.formats.masks import read_regions
from coach_pipeline.datasets.formats.parts import Category, Entry, Label, Part, class_name
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of
from coach_runtime.images.masks import encode_mask

_WHOLE = (0.0, 0.0, 1.0, 1.0)


def read(
    tree: Tree,
    folders: Mapping[str, str],
    masks: Mapping[str, str | None],
    is_kept: Callable[[str], object] = bool,
) -> list[Part]:
    """Label the images. `folders` gives each folder's class, and `masks` each mask's image."""
    mask_of = {image: mask for mask, image in masks.items() if image}
    images = [image for image in tree.images if image not in masks]
    try:
        names = {folder: name and class_name(name) for folder, name in folders.items()}
    except ValueError as error:
        tree.error("not-a-class", "", f"{error}. Rename that folder.")
        return []
    if not any(names.values()):
        names = dict.fromkeys(names, "good")
    if loose := [image for image in images if not names[folder_of(image)]]:
        message = f"{len(loose)} image(s) such as this are in no class folder. Move them into one."
        tree.warn("unlisted-images", loose[0], message)

    classes = sorted(set(names.values()) - {""})
    entries = defaultdict[str | None, list[Entry]](list)
    for image in images:
        name = names[folder_of(image)]
        if not (name and is_kept(name)):
            continue
        label = Label(classes.index(name), _WHOLE)
        entry = Entry(image, image, image, mask_of.get(image, image), labels=[label])
        regions = read_regions(tree, entry.origin, entry) if image in mask_of else ()
        if marked := [where for _, where in regions]:
            label.outline = encode_mask(sum(marked[1:], marked[0]))
        entries[split_of_folder(folder_of(image))].append(entry)
    categories = [Category(id_, name) for id_, name in enumerate(classes, start=1)]
    return [
        Part(split, split or "", categories, own, is_normalised=True, has_own_ids=False)
        for split, own in entries.items()
    ]
