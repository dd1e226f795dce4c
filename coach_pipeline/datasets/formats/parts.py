"""Labels as a file gives them, before they meet their images."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coach_pipeline.datasets.index.tree import folder_of
from coach_pipeline.datasets.text import class_name
from coach_runtime.images.detections import Id

Box = tuple[float, float, float, float]

MAX_OBJECTS = 20_000  # In one image.
_FARTHEST = 1e9  # No image is this large, and training's float32 must not overflow.


@dataclass(frozen=True, slots=True)
class Category:
    id: Id
    name: str
    parent: str | None = None


@dataclass(slots=True)
class Label:
    category: int  # An index into its part's categories.
    box_xywh: Box | None  # None if only the outline is given.
    outline: Any = None  # A COCO segmentation.
    crowd: bool = False
    is_brush_mask: bool = False  # CVAT's, which it calls a crowd.


@dataclass(slots=True)
class Entry:
    id: Id
    file_name: str  # As the labels give it.
    file: str  # In the Tree.
    origin: str  # The file that holds its labels.
    size_wh: tuple[int | None, int | None] = (None, None)
    labels: list[Label] = field(default_factory=list)


class Row(NamedTuple):
    """What a table, or a labelling tool's tag, says of a whole image."""

    image: str
    origin: str
    class_name: str | None = None
    split: str | None = None
    mask: str | None = None  # A file.
    runs: str | None = None  # A mask as run lengths, or "" for an empty one.


# An image, its label file, and whether each of its flags or tags is set.
Ticks = tuple[str, str, dict[str, bool]]


@dataclass
class Part:
    split: str | None  # None if nothing says which.
    origin: str
    categories: list[Category]
    entries: list[Entry]
    is_normalised: bool = False  # Coordinates are shares of the image's sides.
    has_own_ids: bool = True  # Otherwise coach has numbered the classes.


class PartsBuilder:
    """For formats that label by name. Classes are numbered from 1, in the order of their names."""

    def __init__(self) -> None:
        self.entries: dict[str | None, list[Entry]] = defaultdict(list)  # By split.
        self._indices: dict[str, int] = {}

    def category(self, name: Any) -> int:
        """Return a label's category for a class name, or raise ValueError."""
        return self._indices.setdefault(class_name(name), len(self._indices))

    def build(self) -> list[Part]:
        names = sorted(self._indices)
        new_index = {self._indices[name]: index for index, name in enumerate(names)}
        categories = [Category(id_, name) for id_, name in enumerate(names, start=1)]
        parts = []
        for split, entries in self.entries.items():
            name_by_stem(entries)
            for entry in entries:
                for label in entry.labels:
                    label.category = new_index[label.category]
            origin = folder_of(entries[0].origin)
            parts.append(Part(split, origin, categories, entries, has_own_ids=False))
        return parts


def entries_of(parts: Iterable[Part]) -> list[Entry]:
    return [entry for part in parts for entry in part.entries]


def labelled_files(parts: Iterable[Part]) -> set[str]:
    """Return the images that a label file speaks of, and those label files, which may be masks."""
    entries = (entry for entry in entries_of(parts) if entry.origin != entry.file)
    return {file for entry in entries for file in (entry.file, entry.origin)}


def name_by_stem(entries: list[Entry]) -> None:
    """Give each entry its file's stem as an id. Unlike a position, it lasts as images are added."""
    stems = [entry.file.rpartition("/")[2].rpartition(".")[0] for entry in entries]
    are_unique = len(set(stems)) == len(stems)
    for entry, stem in zip(entries, stems, strict=True):
        entry.id = stem if are_unique else entry.file


def number(value: Any) -> float:
    """Return a number, also from text with a decimal comma, or raise ValueError."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < _FARTHEST or isinstance(value, bool):
        raise ValueError(f"{value!r:.40} is not a usable number")
    return result


def side(value: Any) -> int | None:
    """Return an image's width or height. Tools that do not know it write nothing, 0 or -1."""
    return None if value in (None, "") else max(round(number(value)), 0) or None
