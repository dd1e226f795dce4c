"""The names that people give to each split, in lower case."""

import re
from functools import lru_cache
from pathlib import PurePosixPath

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


@lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str | None:
    """From the innermost part that is a split's name, such as `Val` or `train2017`."""
    matches = (_FOLDER.fullmatch(part) for part in reversed(folder.lower().split("/")))
    return next((_SPLIT_OF[match[1]] for match in matches if match), None)


def split_of_file(file: str) -> str | None:
    """From a word in its name, as in `instances_val2017.json`, or else from its folder."""
    path = PurePosixPath(file)
    words = _IN_A_FILE_NAME.findall(path.stem.lower())
    return _SPLIT_OF[words[0]] if words else split_of_folder(str(path.parent))
