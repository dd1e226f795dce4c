"""What the names of a dataset's folders say about the images in them."""

import re
from collections.abc import Collection, Iterable

from coach_pipeline.datasets.index.split_names import split_of_folder
from coach_pipeline.datasets.index.tree import folded, folder_of

IMAGE_FOLDERS = ("images", "image", "jpegimages", "data", "img", "imgs", "photos")
_GOOD = re.compile(
    r"(ok|okay|good|normal|pass(ed)?|accept(ed)?|io|flawless|(defect)?free|"
    r"(no|non)defect(s|ive)?)(parts|images|samples)?"
)


def is_good_name(name: str, others: Collection[str] = ()) -> bool:
    """`others` are the user's own names for good parts."""
    letters = re.sub(r"[\W\d_]", "", folded(name))
    return bool(_GOOD.fullmatch(letters)) or folded(name) in map(folded, others)


def class_folders(images: Iterable[str], good: Collection[str] = ()) -> dict[str, str]:
    """For each folder with images, its class: its outermost name that is no split or wrapper.

    It is empty where there is none.
    """
    steps = {
        folder: [s for s in folder.split("/") if s and not split_of_folder(s)]
        for folder in set(map(folder_of, images))
    }
    while True:
        first = {names[0] if names else "" for names in steps.values()}
        if len(first) != 1 or not (shared := first.pop()) or is_good_name(shared, good):
            return {folder: names[0] if names else "" for folder, names in steps.items()}
        steps = {folder: names[1:] for folder, names in steps.items()}
