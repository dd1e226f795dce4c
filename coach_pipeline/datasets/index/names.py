"""What the name of a folder, a file or a class means."""

import re
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePosixPath

from coach_pipeline.datasets.index import words
from coach_pipeline.datasets.index.tree import folder_of
from coach_pipeline.datasets.index.words import letters, plain, words_of

SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}

_SPLIT = f"(?:(?P<train>{words.TRAIN})|(?P<valid>{words.VALID})|(?P<test>{words.TEST}))"
_FILLER = f"(?:{words.FILLER}|{words.IMAGES})"
_CONTENT = f"(?:{words.IMAGES}|{words.MASK}|annots?|anns?|xmls?)"
_BESIDE_A_SPLIT = f"(?:{_CONTENT}|public|private)"
_SPLIT_FOLDER = re.compile(
    rf"{_BESIDE_A_SPLIT}?{_SPLIT}(?:{_BESIDE_A_SPLIT}|\d{{4}}|set|dir|mixed|用|集){{0,2}}"
)
_SPLIT_WORD = re.compile(_SPLIT)
_SPLIT_AND_REST = (
    re.compile(rf"{_SPLIT}[-_. ]+(?P<rest>.+)", re.IGNORECASE),
    re.compile(rf"(?P<rest>.+?)[-_. ]+{_SPLIT}", re.IGNORECASE),
)


def _with_fillers(core: str) -> re.Pattern[str]:
    filler = f"{_FILLER}|class"
    return re.compile(f"(?:{filler}){{0,2}}(?:{core})(?:{filler}|{words.SIDE}|{words.COPY}){{0,3}}")


def _negated(word: str) -> str:
    return f"{words.NOT_BEFORE}{word}|{word}{words.NOT_AFTER}"


_ANY_GOOD = f"(?:{words.GOOD}|{words.GOOD_ALONE})"
_GOOD = _with_fillers(f"{_ANY_GOOD}|{_negated(words.DEFECT)}")
_FAULTY = _with_fillers(f"{words.DEFECT}|{words.BAD}|{_negated(_ANY_GOOD)}")
_KIND = _with_fillers(words.DEFECT_KIND)
_NO_KIND = re.compile(_negated(words.DEFECT_KIND))
_GOOD_ALONE = re.compile(words.GOOD_ALONE)
_GOOD_WORD = re.compile(words.GOOD)
_NEGATION = re.compile(f"{words.NOT_BEFORE}|{words.NOT_AFTER}")
_IMAGE_FOLDER = re.compile(f"{words.IMAGES}{_FILLER}?")
_NUMBERED = re.compile(rf"(?<![a-z]){words.BATCH}(?:[-_. #]*\d+批?|[-_. #]+[a-z](?![a-z]))")
_DATE = re.compile(
    rf"(?:(?<![a-z]){words.TIME}[-_., ]*)?\d+"
    rf"(?:(?:[-_., ]*{words.TIME}|{words.AFTER_A_NUMBER})(?![a-z]))?"
)
_LONG_NUMBER = re.compile(r"\d{4}|\d[-_. ]\d|\d[^\W\d]|[^\W\d][-_., ]*\d")
_ONLY_FILLERS = re.compile(f"(?:{_FILLER}|{words.COPY}){{0,3}}")
_UNSORTED = re.compile(f"{_FILLER}?(?:{words.UNSORTED}|{words.TIME}|{words.COPY}){_FILLER}?")
_DOUBT = re.compile(r"[!?¬]")


@lru_cache(maxsize=4096)
def split_of_folder(folder: str) -> str | None:
    """Return the split of the innermost part that names one, such as `Val` or `train2017`."""
    spelt = (re.sub(r"[-_ ]", "", plain(part)) for part in reversed(folder.split("/")))
    names = ("valid" if name in ("eval", "evaluation") else name for name in spelt)
    return next((match.lastgroup for match in map(_SPLIT_FOLDER.fullmatch, names) if match), None)


def split_of_file(file: str) -> str | None:
    """Return the split from a word in its name, as in `val2017.json`, or from its folder."""
    path = PurePosixPath(file)
    matches = filter(None, map(_SPLIT_WORD.fullmatch, words_of(path.stem.lower())))
    return next((match.lastgroup for match in matches), None) or split_of_folder(str(path.parent))


def split_and_class(name: str) -> tuple[str, str] | None:
    """Return the two halves of a name such as `normal_test` or `TrainGood`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    for match in filter(None, (pattern.fullmatch(spaced) for pattern in _SPLIT_AND_REST)):
        if letters(match["rest"]):
            return next(split for split in SPLIT_NAMES if match[split]), match["rest"]
    return None


@lru_cache(maxsize=4096)
def is_good_name(name: str) -> bool:
    """Tell whether a name says that parts are good, as `OK品` and `0_good_line2` do."""
    return bool(_GOOD.fullmatch(_without_batch(name))) and not _DOUBT.search(name)


@lru_cache(maxsize=4096)
def is_faulty_name(name: str) -> bool:
    """Tell whether a name says no more than that a part is faulty."""
    return bool(_FAULTY.fullmatch(_without_batch(name)))


def is_defect_name(name: str) -> bool:
    """Tell whether a name says that a part is faulty, or is a common kind of defect."""
    return is_faulty_name(name) or bool(_KIND.fullmatch(_without_batch(name)))


def has_faulty_word(name: str) -> bool:
    """Tell whether a word or two of a longer name, such as `cam1_NG_0042`, call a part faulty."""
    own = [word for word in words_of(name) if not word.isdecimal()]
    pairs = list(map("".join, pairwise(own)))
    is_negated = any(_GOOD.fullmatch(pair) or _NO_KIND.fullmatch(pair) for pair in pairs)
    is_named = any(map(_FAULTY.fullmatch, [*own, *pairs])) or any(map(_KIND.fullmatch, own))
    return is_named and not is_negated


def has_good_word(name: str, is_lenient: bool = False) -> bool:
    """Tell whether a longer name, such as `good_but_dusty`, may still mean good parts.

    If it `is_lenient`, so may `MT_Free` and `no_crack`.
    """
    own = words_of(name)
    if is_lenient and own and (_GOOD_ALONE.fullmatch(own[-1]) or _NO_KIND.fullmatch(letters(name))):
        return not has_faulty_word(name)
    is_denied = any(map(_NEGATION.fullmatch, own)) or has_faulty_word(name) or is_faulty_name(name)
    return any(map(_GOOD_WORD.fullmatch, own)) and not is_denied


@lru_cache(maxsize=4096)
def is_batch_name(name: str) -> bool:
    """Tell whether it only dates or counts things, as `2024-03-01` and `lot 7` do, but not `7`."""
    is_counted = _NUMBERED.search(plain(name)) or _LONG_NUMBER.search(name)
    return bool(is_counted and _ONLY_FILLERS.fullmatch(_without_batch(name)))


def is_unsorted_name(name: str) -> bool:
    """Tell whether it is one such as `new`, `backup` or `Monday`, which says nothing of a part."""
    return bool(_UNSORTED.fullmatch(letters(name)))


def is_image_folder(name: str) -> bool:
    return bool(_IMAGE_FOLDER.fullmatch(letters(name)))


def is_in_good_folder(image: str) -> bool:
    """Tell whether the innermost of its folders that gives a verdict is a good one."""
    names = reversed(folder_of(image).split("/"))
    return next((is_good_name(n) for n in names if is_good_name(n) or is_faulty_name(n)), False)


def _without_batch(name: str) -> str:
    """Return a name's letters, less those of a date or a batch's number."""
    return letters(_DATE.sub(" ", _NUMBERED.sub(" ", plain(name))))
