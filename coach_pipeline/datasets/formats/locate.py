"""Finds the image that a label names, although the name was written on another machine."""

import os
import posixpath
import re
from collections import defaultdict
from functools import cached_property
from itertools import takewhile
from operator import eq
from urllib.parse import unquote

from coach_pipeline.datasets.index.names import is_image_folder, split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folded, folder_of, name_of, stem_of

_ABSOLUTE = re.compile(r"/|[a-zA-Z]:/|\w+://")


class Locator:
    """`origin` is always the label file that names the image, and `split` is that file's."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._found_in: dict[object, str] = {}  # Where a named folder's images turned up.

    def find(self, name: str, origin: str, split: str | None, if_missing: str = "") -> str | None:
        """Return the image with this name, or report why there is none."""
        tree = self._tree
        slashed = name.replace("\\", "/")
        path = posixpath.normpath(slashed)
        beside = posixpath.normpath(posixpath.join(folder_of(origin), path))
        if beside in tree.stamps:
            return beside
        climbs = beside.split("/")[0] == ".."
        # One that climbs and leads nowhere is only stale, as in Label Studio's exports.
        is_outside = "\0" in name or (climbs and os.path.lexists(tree.root / beside))
        for spelling in () if is_outside else (path, unquote(path)):
            found = self._search(spelling, origin, split)
            if len(found) == 1:
                return found[0]
            if found:
                choice = " or ".join(found)
                message = f"The image {spelling!r:.200} could be {choice}. Give its folder too."
                tree.error("ambiguous-image", origin, message)
                return None
        if is_outside or climbs or _ABSOLUTE.match(slashed):
            message = (
                f"The image {name!r:.200} is outside the dataset. Move it in and fix its name."
            )
            tree.error("image-outside-dataset", origin, message)
        elif if_missing:
            tree.error("missing-image", origin, if_missing)
        else:
            message = (
                f"{name_of(origin)} lists this image, but it is not in the dataset. Restore it or "
                "remove its entry."
            )
            tree.error("missing-image", beside, message)
        return None

    def find_by_stem(self, stem: str, name: str, origin: str, split: str | None) -> str | None:
        """Find a label file's one image. The `name` inside goes stale when pairs are renamed."""
        if names := self._names_by_stem.get(folded(name_of(stem))):
            best = name if name in names else min(names)
            name = f"{name_of(folder_of(stem))}/{best}".lstrip("/")
        if_missing = f"Its image, {name or stem!r:.200}, is missing. Restore it."
        return self.find(name or name_of(stem), origin, split, if_missing)

    @cached_property
    def _names_by_stem(self) -> dict[str, set[str]]:
        names = defaultdict(set)
        for image in self._tree.images:
            if "segmentation" not in folder_of(image).lower():  # VOC's masks share their names.
                names[stem_of(image)].add(name_of(image))
        return names

    @cached_property
    def _splits_with_folders(self) -> set[str | None]:
        return {split_of_folder(folder_of(image)) for image in self._tree.images} - {None}

    def _search(self, path: str, origin: str, split: str | None) -> list[str]:
        """Return the file that fits best, or two that fit equally well, or none."""
        named = self._tree.by_name.get(folded(name_of(path)), [])
        key = (folder_of(path), origin, split)
        if len(named) > 8 and key in self._found_in:  # Many folders that number their images alike.
            guess = posixpath.join(self._found_in[key], name_of(path))
            if guess in self._tree.stamps:
                return [guess]
        # Splits often number their images alike, too. Another split's is not this one.
        if split in self._splits_with_folders:
            named = [file for file in named if split_of_folder(folder_of(file)) in (None, split)]
        if len(named) < 2:
            return named
        ranked = sorted((_similarity(file, path, origin, split), file) for file in named)
        (second, other), (first, best) = ranked[-2:]
        if first == second:
            return [other, best]
        self._found_in[key] = folder_of(best)
        return [best]


def _similarity(file: str, path: str, origin: str, split: str | None) -> tuple[int, ...]:
    steps = folded(file).split("/")
    folder = folded(name_of(folder_of(file)))
    return (
        _shared_start(steps[::-1], folded(path).split("/")[::-1]),
        _shared_start(steps, folded(folder_of(origin)).split("/")),
        split_of_folder(folder_of(file)) == split,
        stem_of(origin).endswith(f"_{folder}"),  # As CVAT names its subsets.
        any(map(is_image_folder, steps[:-1])),
        name_of(file) == name_of(path),
    )


def _shared_start(ours: list[str], theirs: list[str]) -> int:
    return sum(takewhile(bool, map(eq, ours, theirs)))
