"""Labels as a file gives them, before they meet their images."""

import math
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from coach_pipeline.datasets.index.tree import folder_of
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


@dataclass(slots=True)
class Entry:
    id: Id
    file_name: str  # As the labels give it.
    file: str  # In the Tree.
    origin: str  # The file that holds its labels.
    size_wh: tuple[int | None, int | None] = (None, None)
    labels: list[Label] = field(default_factory=list)


@dataclass
class Part:
    split: str | None  # None if nothing says which.
    origin: str
    categories: list[Category]
    entries: list[Entry]
    is_normalised: bool = False  # Coordinates are shares of the image's sides.
    has_own_ids: bool = True  # Otherwise coach has numbered the classes.


def labelled_files(parts: Iterable[Part]) -> set[str]:
    """The images that a label file speaks of, and those label files, which may be masks."""
    entries = (entry for part in parts for entry in part.entries if entry.origin != entry.file)
    return {file for entry in entries for file in (entry.file, entry.origin)}


def number(value: Any) -> float:
    """Raises ValueError. Some tools write numbers as text, and some locales with a comma."""
    try:
        result = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not abs(result) < _FARTHEST or isinstance(value, bool):
        raise ValueError(f"{value!r:.40} is not a usable number")
    return result


def side(value: Any) -> int | None:
    """An image's width or height. Tools that do not know it write nothing, 0 or -1."""
    return None if value in (None, "") else max(round(number(value)), 0) or None


def class_name(value: Any) -> str:
    """Raises ValueError."""
    if type(value) not in (str, int, float) or not (name := str(value).strip()):
        raise ValueError(f"{value!r:.40} is not a class's name")
    return unicodedata.normalize("NFC", storable(name))


def storable(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"{text!a:.80} is not whole Unicode text") from None
    return text


def name_by_stem(entries: list[Entry]) -> None:
    """For formats with no image ids. A name, unlike a position, lasts as images are added."""
    stems = [entry.file.rpartition("/")[2].rpartition(".")[0] for entry in entries]
    are_unique = len(set(stems)) == len(stems)
    for entry, stem in zip(entries, stems, strict=True):
        entry.id = stem if are_unique else entry.file


def turned(box: Box, degrees: float) -> Box:
    """The box that encloses this one, once it is turned about its centre."""
    if not degrees % 180:
        return box
    left, top, width, height = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    across, down = abs(width) * cos + abs(height) * sin, abs(width) * sin + abs(height) * cos
    corner = left + (width - across) / 2, top + (height - down) / 2
    return round(corner[0], 3), round(corner[1], 3), round(across, 3), round(down, 3)


def between(left: float, top: float, right: float, bottom: float) -> Box:
    return left, top, right - left, bottom - top


class ClassNames:
    """For formats that label by name. Classes are numbered from 1, in the order of their names."""

    def __init__(self) -> None:
        self._places: dict[str, int] = {}

    def place(self, name: Any) -> int:
        """Raises ValueError."""
        return self._places.setdefault(class_name(name), len(self._places))

    def parts(self, entries: Mapping[str | None, list[Entry]]) -> list[Part]:
        names = sorted(self._places)
        places = {self._places[name]: place for place, name in enumerate(names)}
        for found in entries.values():
            name_by_stem(found)
            for label in (label for entry in found for label in entry.labels):
                label.category = places[label.category]
        categories = [Category(id_, name) for id_, name in enumerate(names, start=1)]
        return [
            Part(s, folder_of(e[0].origin), categories, e, has_own_ids=False)
            for s, e in entries.items()
        ]
