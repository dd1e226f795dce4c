"""What the names of a dataset's folders mean."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from pathlib import PurePosixPath

from coach_pipeline.datasets.index.tree import folded, folder_of

SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}
_SPLIT_OF = {name: split for split, names in SPLIT_NAMES.items() for name in names}
_WORD = f"({'|'.join(_SPLIT_OF)})"
_CONTENT = "images?|imgs?|photos|labels?|annotations?|annots?|anns?|xmls?|masks?"
_FOLDER = re.compile(rf"(?:(?:{_CONTENT})[-_ ])?{_WORD}[-_ ]?(?:\d{{4}}|set|data|{_CONTENT})?")
_IN_A_FILE_NAME = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")
IMAGE_FOLDERS = ("images", "image", "jpegimages", "data", "img", "imgs", "photos")
_GOOD = re.compile(
    r"(ok|okay|good|normal|pass(ed)?|accept(ed)?|io|flawless|(defect)?free|"
    r"(no|non)defect(s|ive)?)(parts|images|samples)?"
)
_FAULTY = re.compile(r"n(ot)?ok|ng|nio|bad|fault[ys]?|fail(ed)?|reject(s|ed)?|defect(s|ive)?")


@lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str | None:
    """Return the split of the innermost part that names one, such as `Val` or `train2017`."""
    matches = (_FOLDER.fullmatch(part) for part in reversed(folder.lower().split("/")))
    return next((_SPLIT_OF[match[1]] for match in matches if match), None)


def split_of_file(file: str) -> str | None:
    """Return the split from a word in its name, as in `val2017.json`, or from its folder."""
    path = PurePosixPath(file)
    words = _IN_A_FILE_NAME.findall(path.stem.lower())
    return _SPLIT_OF[words[0]] if words else split_of_folder(str(path.parent))


def _letters(name: str) -> str:
    return re.sub(r"[\W\d_]", "", folded(name))


def is_good_name(name: str, others: Collection[str] = ()) -> bool:
    """`others` are the user's own names for good parts."""
    return bool(_GOOD.fullmatch(_letters(name))) or folded(name) in map(folded, others)


def is_faulty_name(name: str) -> bool:
    """Tell whether a name says no more than that a part is faulty."""
    return bool(_FAULTY.fullmatch(_letters(name)))


def is_in_good_folder(image: str) -> bool:
    return any(map(is_good_name, folder_of(image).split("/")))


def class_folders(images: Iterable[str], good: Collection[str] = ()) -> dict[str, str]:
    """Return the class of each folder with images, or nothing.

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
        name = names.pop()
        if not name or is_faulty_name(name):
            break
        depth += 1
    depths = (
        n for each in steps.values() for n, name in enumerate(each) if is_good_name(name, good)
    )
    depth = min(depths, default=depth)
    return {folder: "".join(each[depth : depth + 1]) for folder, each in steps.items()}
