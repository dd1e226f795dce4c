"""Finds and reads the YOLO text file of each image."""

import re
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence

from coach_pipeline.datasets.formats import parts
from coach_pipeline.datasets.formats.parts import Entry, Label
from coach_pipeline.datasets.formats.yolo_classes import ClassLists
from coach_pipeline.datasets.formats.yolo_lines import Ambiguous, Line, find_columns
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    name_of,
    without_suffix,
)

_NOT_LABELS = re.compile(r"classes|readme.*|licen[sc]e.*|notes?|labels|labelmap")
_MAX_FAULTS = 3  # In one file.
MAX_LABEL_MEGABYTES = 50


def _label_stems(image: str) -> Iterator[str]:
    """Below `labels` or `annotations` in place of the last `images`, or beside the image."""
    steps = folded(without_suffix(image)).split("/")
    for place in reversed(range(len(steps) - 1)):
        if "images" in steps[place]:
            for word in ("labels", "annotations"):
                renamed = steps[place].replace("jpegimages", "images").replace("images", word)
                yield "/".join([*steps[:place], renamed, *steps[place + 1 :]])
    yield "/".join(steps)
    yield "/".join([*steps[:-1], "labels", steps[-1]])


class LabelFiles:
    def __init__(self, tree: Tree, classes: ClassLists) -> None:
        self._tree, self._classes = tree, classes
        self._files = {folded(without_suffix(file)): file for file in tree.ending_in(".txt")}
        self._folders: set[str] = set()
        self._faults = Counter[str]()

    def file_for(self, image: str) -> str | None:
        if (twin := f"{without_suffix(image)}.txt") in self._tree.stamps:
            return twin
        return next(filter(None, map(self._files.get, _label_stems(image))), None)

    def is_a_label(self, file: str) -> bool:
        return file in map(self.file_for, self._tree.images)

    def entries(self, images: Sequence[str]) -> list[Entry]:
        found = []
        for image in images:
            file = self.file_for(image)
            found.append(Entry("", name_of(image), image, file or image))
            if file:
                self._folders.add(folder_of(file))
        parts.name_by_stem(found)
        return found

    def report_orphans(self) -> None:
        claimed = set(map(self.file_for, self._tree.images))
        for stem, file in self._files.items():
            is_other = _NOT_LABELS.fullmatch(name_of(stem)) or split_of_folder(name_of(stem))
            if folder_of(file) in self._folders and file not in claimed and not is_other:
                report = self._tree.error if self._tree.stamps[file][0] else self._tree.warn
                report("missing-image", file, "It labels no image. Restore that, or remove this.")

    def read_labels(self, entries: Sequence[Entry], has_keypoints: bool) -> None:
        files = {e.origin: self._numbers(e.origin) for e in entries if e.origin != e.file}
        try:
            columns = find_columns(
                [[n for *_, n in rows] for rows in files.values()], has_keypoints
            )
        except Ambiguous as error:
            self._tree.error(error.code, next(file for file in files if files[file]), str(error))
            return
        if str(columns) and not has_keypoints:
            first = next(file for file, rows in files.items() if any(len(n) > 5 for *_, n in rows))
            message = f"Lines such as these end with {columns}, which is left out."
            self._tree.warn("extra-columns", first, message)
        for entry in entries:
            for count, place, numbers in files.get(entry.origin, ()):
                try:
                    box, polygon = columns.shape(numbers)
                except ValueError as error:
                    self._fault(entry.origin, count, error)
                    continue
                entry.labels.append(Label(place, box, polygon and [polygon]))

    def _numbers(self, file: str) -> list[tuple[int, int, Line]]:
        """Each line's number, its class and its values."""
        rows, place_of = list[tuple[int, int, Line]](), self._classes.places_for(file)
        lines = (self._tree.read_text(file, MAX_LABEL_MEGABYTES) or "").splitlines()
        for count, line in enumerate(lines, start=1):
            if self._faults[file] >= _MAX_FAULTS or len(rows) > parts.MAX_OBJECTS:
                break
            if words := line.partition("#")[0].strip("\ufeff\x1a").split():
                try:
                    if len(words) in (9, 10) and words[8][0].isalpha():
                        raise ValueError("this is DOTA's oriented box, which coach does not read")
                    id_, *values = map(parts.number, words)
                    if id_ not in place_of:
                        raise ValueError(f"the dataset names no class {words[0]:.40}")
                    rows.append((count, place_of[id_], array("d", values)))
                except ValueError as error:
                    self._fault(file, count, error)
        return rows

    def _fault(self, file: str, line: int, cause: ValueError) -> None:
        self._faults[file] += 1
        if self._faults[file] <= _MAX_FAULTS:
            self._tree.error("bad-line", file, f"Line {line}: {cause}. Fix or remove it.")
