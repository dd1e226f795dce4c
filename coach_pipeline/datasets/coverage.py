"""Names every file that looks like an image or a label, and is not used."""

import re
from collections.abc import Mapping, Sequence

from coach_pipeline.datasets.formats.parts import Part, entries_of, labelled_files
from coach_pipeline.datasets.index.image_facts import ImageFacts
from coach_pipeline.datasets.index.listing import is_other_picture
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    group_by,
    name_of,
    spread,
    stem_of,
    suffix_of,
)
from coach_runtime.images.decoding import UNREAD_SUFFIXES

_OBJECTS = re.compile(r'(?m)([\s,][-\d.,e]+){4}|<object|"(shapes|bbox|points|objects|regions)"')


def check_other_pictures(tree: Tree) -> None:
    for file in (file for file in tree.others() if is_other_picture(tree.root / file)):
        suffix = suffix_of(file)
        if suffix in UNREAD_SUFFIXES:
            fix = f"{suffix[1:].upper()} is not read, so it is left out. Convert it to PNG or JPEG."
        else:
            fix = "It is a picture, but is left out for its name. Give it its format's suffix."
        tree.warn("unread-images", file, fix)


def check_pages(tree: Tree, facts: Mapping[str, ImageFacts]) -> None:
    if files := [file for file, one in facts.items() if one.has_more_pages]:
        message = (
            f"{len(files):,} image(s) such as this have several pages or frames, and only the "
            "first is used. Save each as a file, or three channels as one RGB image."
        )
        tree.warn("further-pages", files[0], message)


def check_unread_labels(tree: Tree, parts: Sequence[Part]) -> None:
    """Name unread files that share an image's name: an error if the image then has no labels."""
    unread = [file for file in tree.ending_in(".txt", ".xml", ".json") if file not in tree.opened]
    if not unread:
        return
    labelled = labelled_files(parts)
    stems = set(map(stem_of, tree.images))
    bare = {stem_of(file) for file in tree.images if file not in labelled}
    used = {stem_of(entry.file) for entry in entries_of(parts) if entry.file not in labelled}
    named = (file for file in unread if stem_of(file) in stems)
    for folder, files in group_by(named, folder_of).items():
        if not any(_OBJECTS.search(tree.start_of(file)) for file in spread(files, 20)):
            continue  # Such as a camera's notes on each frame.
        lost = [file for file in files if stem_of(file) in bare]
        is_taught_wrong = sum(stem_of(file) in used for file in lost) > len(files) / 2
        effect = (
            "their images count as having no objects" if is_taught_wrong else "they are not used"
        )
        (tree.error if is_taught_wrong else tree.warn)(
            "unused-annotations",
            folder,
            f"{len(files):,} file(s) here look like labels, such as "
            f"{name_of((lost or files)[0])!r}, but lie elsewhere or are in another format than the "
            f"rest, so {effect}. Put them with the other labels, in that format, "
            "or remove them.",
        )


def check_unlisted_images(tree: Tree, parts: Sequence[Part], may_fail: bool) -> None:
    """Name the images that no label file lists."""
    listed = {file for e in entries_of(parts) for file in (e.file, e.origin)}
    used = set(map(folder_of, listed))
    named = {part.split for part in parts}
    were_parsed = not tree.problems.errors
    unlisted = (image for image in tree.images if image not in listed)
    for folder, images in group_by(unlisted, folder_of).items():
        split = split_of_folder(folder)
        if split and split not in named and folder not in used:
            if split == "test":
                tree.warn("unlabelled-test", folder, "It has no labels, so it is unused.")
            elif were_parsed and may_fail:
                message = (
                    f"No label file covers the {split} split. Add one in the format of the others, "
                    "or remove this folder."
                )
                tree.error("missing-split", folder, message)
        elif folder in used or (were_parsed and "segmentation" not in folded(folder)):
            tree.warn(
                "unlisted-images",
                folder,
                f"{len(images)} image(s) in this folder are not listed and will not be used, "
                f"such as {name_of(images[0])!r}. Label them, or move good parts to a folder "
                "named good.",
            )
