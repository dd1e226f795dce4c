"""A dataset's files. Readers find theirs here, so no name in a label can lead anywhere else."""

import copy
import posixpath
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.index.listing import Stamp
from coach_pipeline.datasets.text import decode_text
from coach_runtime.images.decoding import IMAGE_SUFFIXES

T = TypeVar("T")
Key = TypeVar("Key")


def folded(name: str) -> str:
    """Return one spelling for names that differ only in letter case or Unicode normal form."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def folder_of(file: str) -> str:
    return file.rpartition("/")[0]


def name_of(file: str) -> str:
    return file.rpartition("/")[2]


def without_suffix(file: str) -> str:
    return posixpath.splitext(file)[0]


def stem_of(file: str) -> str:
    """Return a file's name, folded and without its suffix."""
    return folded(without_suffix(name_of(file)))


def without_suffixes(file: str) -> str:
    """Return a label file's path less its suffix, and less its image's, as in `a.jpg.txt`."""
    path = without_suffix(file)
    return without_suffix(path) if suffix_of(path) in IMAGE_SUFFIXES else path


def label_stem(file: str) -> str:
    """Return the `stem_of` the image that a label file is named after."""
    return folded(name_of(without_suffixes(file)))


def spread(files: list[str], count: int) -> list[str]:
    """Return up to `count` of the files, evenly spaced."""
    return files[:: len(files) // count + 1]


def suffix_of(file: str) -> str:
    return posixpath.splitext(file)[1].lower()


def group_by(items: Iterable[T], key: Callable[[T], Key]) -> dict[Key, list[T]]:
    """Return the items that have each key, in their order."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


class Tree:
    """A file is known by its path below the root, with forward slashes."""

    def __init__(self, root: Path, stamps: dict[str, Stamp], problems: Problems) -> None:
        self.root = root
        self.problems = problems
        self.stamps = {file: stamps[file] for file in sorted(stamps) if name_of(file)[:1] != "."}
        self.opened: set[str] = set()  # The files that a reader took, or has named as not read.
        self._by_suffix = group_by(self.stamps, suffix_of)

    def ending_in(self, *suffixes: str) -> list[str]:
        return sorted(file for suffix in suffixes for file in self._by_suffix.get(suffix, ()))

    @cached_property
    def images(self) -> list[str]:
        return self.ending_in(*IMAGE_SUFFIXES)

    @cached_property
    def by_name(self) -> dict[str, list[str]]:
        """Every file, by its folded name."""
        return group_by(self.stamps, lambda file: folded(name_of(file)))

    def others(self) -> list[str]:
        """Return the files whose suffix is no readable image's."""
        return self.ending_in(*self._by_suffix.keys() - IMAGE_SUFFIXES)

    def only(self, files: Iterable[str]) -> "Tree":
        part = Tree(self.root, {file: self.stamps[file] for file in files}, self.problems)
        part.opened = self.opened
        return part

    def silent(self) -> "Tree":
        """Return the same files, for a first look whose problems a later one reports."""
        twin = copy.copy(self)
        twin.problems = Problems()
        twin.opened = set()
        return twin

    def error(self, code: str, file: str, message: str) -> None:
        self.problems.error(code, self.root / file, message)

    def warn(self, code: str, file: str, message: str) -> None:
        self.problems.warn(code, self.root / file, message)

    def start_of(self, file: str, size: int = 4096) -> str:
        """Return a file's first text, to tell its format by, or "" if it cannot be read."""
        try:
            return decode_text(read_plain_file(self.root / file, size), errors="replace")
        except OSError:
            return ""

    def read_bytes(self, file: str, max_megabytes: int) -> bytes | None:
        """Return a label file's content, or report why it cannot be read."""
        self.opened.add(file)
        if self.stamps[file][0] > max_megabytes * 10**6:
            self.error("too-large", file, f"It is over the limit of {max_megabytes} MB. Split it.")
            return None
        try:
            return read_plain_file(self.root / file)
        except OSError as error:
            self.error("unreadable-annotations", file, f"{error.strerror}. Restore it.")
            return None

    def read(self, file: str, max_megabytes: int, decode: Callable[[bytes], T]) -> T | None:
        """Return a label file as `decode_text` or `parse_xml` gives it, or report its encoding."""
        content = self.read_bytes(file, max_megabytes)
        try:
            return None if content is None else decode(content)
        except UnicodeError:
            self.error("unreadable-annotations", file, "This is not Unicode. Save it as UTF-8.")
            return None

    def read_lines(self, file: str, max_megabytes: int) -> list[str]:
        """Return a text file's lines, without the space around each."""
        text = self.read(file, max_megabytes, decode_text) or ""
        return [line.strip() for line in text.splitlines()]


def read_plain_file(path: Path, max_bytes: int = -1) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # A pipe would block, and a device never end.
        raise OSError(0, "It is not a plain file")
    with path.open("rb") as file:
        return file.read(max_bytes)
