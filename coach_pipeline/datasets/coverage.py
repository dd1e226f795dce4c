"""Names the images, and pages of images, that are not used."""

from collections.abc import Mapping, Sequence

from coach_pipeline.datasets.formats.parts import Part, entries_of
from coach_pipeline.datasets.index.image_facts import ImageFacts
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of, group_by, name_of


def check_pages(tree: Tree, facts: Mapping[str, ImageFacts]) -> None:
    if files := [file for file, one in facts.items() if one.has_more_pages]:
        message = (
            f"{len(files):,} image(s) such as this have several pages or frames, and only the "
            "first is used. Save each as a file, or three channels as one RGB image."
        )
        tree.warn("further-pages", files[0], message)


def check_unlisted_images(tree: Tree, parts: Sequence[Part], may_fail: bool) -> None:
    """Name the images that no label file lists."""
    listed = {file for e in entries_of(parts) for file in (e.file, e.origin)}
    used = set(map(folder_of, listed))
    named = {part.split for part in parts}
    were_parsed = not tree.problems.errors
    unlisted = (image for image in tree.images if image not in listed and image not in tree.opened)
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
        elif folder in used or were_parsed:
            tree.warn(
                "unlisted-images",
                folder,
                f"{len(images)} image(s) in this folder are not listed and will not be used, "
                f"such as {name_of(images[0])!r}. Label them, or move good parts to a folder "
                "named good.",
            )
