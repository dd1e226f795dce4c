"""Finds the image that a label names, although the name was written on another machine."""

import os
import posixpath
import re
from collections import defaultdict
from functools import cached_property
from itertools import takewhile
from operator import eq
from urllib.parse import unquote

from coach_pipeline.datasets.index.names import IMAGE_FOLDERS, split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    name_of,
    stem_of,
    without_suffix,
)

_ABSOLUTE = re.compile(r"/|[a-zA-Z]:/|\w+://")


class NotFound(Exception):
    def __init__(self, code: str, file: str, message: str) -> None:
        super().__init__(message)
        self.code, self.file = code, file


def _shared(ours: list[str], theirs: list[str]) -> int:
    return sum(takewhile(bool, map(eq, ours, theirs)))


class Locator:
    """For the names in one folder's annotation files, which are of one split."""

    def __init__(self, tree: Tree, folder: str, split: str | None) -> None:
        self._tree, self._folder, self._split = tree, folder, split
        self._where: dict[tuple[str, str], str] = {}  # Where a named folder's images turned up.

    @cached_property
    def _has_own_folder(self) -> bool:
        folders = {folder_of(image) for image in self._tree.images}
        return bool(self._split) and self._split in map(split_of_folder, folders)

    def find(self, name: str, origin: str) -> str:
        """`origin` is the file that gave the name."""
        path = posixpath.normpath(name.replace("\\", "/"))
        beside = posixpath.normpath(posixpath.join(self._folder, path))
        if beside in self._tree.stamps:
            return beside
        climbs = beside.split("/")[0] == ".."
        outside = NotFound(
            "image-outside-dataset",
            origin,
            f"The image {name!r:.200} is outside the dataset. Move it in and fix its name.",
        )
        # One that climbs and leads nowhere is only stale, as in Label Studio's exports.
        if "\0" in name or (climbs and os.path.lexists(self._tree.root / beside)):
            raise outside
        if found := self._search(path, origin) or self._search(unquote(path), origin):
            return found
        if climbs or _ABSOLUTE.match(name.replace("\\", "/")):
            raise outside
        raise NotFound(
            "missing-image",
            beside,
            f"{name_of(origin)} lists this image, but it is not in the dataset. Restore it or "
            "remove its entry.",
        )

    def _search(self, path: str, origin: str) -> str | None:
        named = self._tree.by_name.get(folded(name_of(path)), [])
        key = (folder_of(path), origin)
        if len(named) > 8 and key in self._where:  # Many folders that number their images alike.
            guess = posixpath.join(self._where[key], name_of(path))
            if guess in self._tree.stamps:
                return guess
        # Splits often number their images alike, too. Another split's is not this one.
        allowed = (None, self._split)
        if self._has_own_folder:
            named = [file for file in named if split_of_folder(folder_of(file)) in allowed]
        if len(named) > 1:
            ranked = sorted((self._similarity(file, path, origin), file) for file in named)
            (second, other), (first, best) = ranked[-2:]
            if first == second:
                raise NotFound(
                    "ambiguous-image",
                    origin,
                    f"The image {path!r:.200} could be {other} or {best}. Give its folder too.",
                )
            self._where[key] = folder_of(best)
            return best
        return named[0] if named else None

    def _similarity(self, file: str, path: str, origin: str) -> tuple[int, ...]:
        parts, folder = folded(file).split("/"), folded(name_of(folder_of(file)))
        return (
            _shared(parts[::-1], folded(path).split("/")[::-1]),
            _shared(parts, folded(self._folder).split("/")),
            split_of_folder(folder_of(file)) == self._split,
            folded(without_suffix(origin)).endswith(f"_{folder}"),  # As CVAT names its subsets.
            any(part in IMAGE_FOLDERS for part in parts),
            name_of(file) == name_of(path),
        )


class ImagesByStem:
    """For formats with a label file for each image."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._locators: dict[tuple[str, str | None], Locator] = {}
        self._names: dict[str, set[str]] = defaultdict(set)
        for image in tree.images:
            if "segmentation" not in folder_of(image).lower():  # VOC's masks share their names.
                self._names[stem_of(image)].add(name_of(image))

    def find(self, origin: str, stem: str, named: str | None, split: str | None) -> str | None:
        """By the file's own name first: the one inside goes stale when pairs are renamed."""
        if names := self._names.get(folded(name_of(stem))):
            name = named if named in names else min(names)
            named = f"{name_of(folder_of(stem))}/{name}".lstrip("/")
        key = (folder_of(origin), split)
        if key not in self._locators:
            self._locators[key] = Locator(self._tree, *key)
        try:
            return self._locators[key].find(named or name_of(stem), origin)
        except NotFound as fault:
            message = str(fault)
            if fault.code == "missing-image":
                message = f"Its image, {named or stem!r:.200}, is missing. Restore it."
            self._tree.error(fault.code, origin, message)
            return None
