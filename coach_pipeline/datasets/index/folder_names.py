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
_FAULTY = re.compile(r"n(ot)?ok|ng|nio|bad|fault[ys]?|fail(ed)?|reject(s|ed)?|defect(s|ive)?")


def _letters(name: str) -> str:
    return re.sub(r"[\W\d_]", "", folded(name))


def is_good_name(name: str, others: Collection[str] = ()) -> bool:
    """`others` are the user's own names for good parts."""
    return bool(_GOOD.fullmatch(_letters(name))) or folded(name) in map(folded, others)


def is_faulty_name(name: str) -> bool:
    """One that says no more than that a part is faulty."""
    return bool(_FAULTY.fullmatch(_letters(name)))


def is_in_good_folder(image: str) -> bool:
    return any(map(is_good_name, folder_of(image).split("/")))


def class_folders(images: Iterable[str], good: Collection[str] = ()) -> dict[str, str]:
    """For each folder with images, its class, or nothing.

    Classes lie beside a folder of good parts, or else below any folders that wrap them all.
    """
    steps = {
        folder: [name for name in folder.split("/") if name and not split_of_folder(name)]
        for folder in set(map(folder_of, images))
    }
    depth = 0
    while (
        len(names := {name for each in steps.values() for name in each[depth : depth + 1] or [""]})
        == 1
    ):
        if not (name := names.pop()) or is_faulty_name(name):
            break
        depth += 1
    depths = (
        n for each in steps.values() for n, name in enumerate(each) if is_good_name(name, good)
    )
    depth = min(depths, default=depth)
    return {folder: "".join(each[depth : depth + 1]) for folder, each in steps.items()}
