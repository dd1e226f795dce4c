"""Tables with a row for each image, as spreadsheets save them: its class, split or mask."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial

from coach_pipeline.datasets.formats import mask_names
from coach_pipeline.datasets.formats.parts import Row
from coach_pipeline.datasets.formats.table_columns import MASK_HEADING, Column, Columns
from coach_pipeline.datasets.index import names, words
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    label_stem,
    name_of,
    stem_of,
    suffix_of,
    without_suffix,
)
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.text import class_name, decode_text
from coach_runtime.images.decoding import IMAGE_SUFFIXES

MAX_MEGABYTES = 500
# Their headings, or with none, an image and four numbers of pixels.
BOX_COLUMNS = (
    r"(?i)\A.*(x_?min|bbox|x_?cent|\bx1\b.*\by1\b)"
    r"|\.(jpe?g|png)([,;\t]\d+){2}([,;\t]\d\d+){2}[,;\t]"
)

_SEPARATORS = (",", ";", "\t", "|", r"\s+")
_MAX_TABLES = 100
_MAX_COLUMNS = 500
_MAX_FAULTS = 20
_SAMPLE_ROWS = 2000
_NO_LABELS = re.compile("readme|licen[sc]e|submission")
_WITH_CLASS = re.compile(r"(.+\.[A-Za-z]+)_(\w+)")  # As in Severstal's ImageId_ClassId.


def read(tree: Tree, options: DatasetOptions) -> list[Row]:
    """Return the rows of every table that names images. One that is not understood stays unread."""
    files = tree.ending_in(".csv", ".tsv", ".tab", ".txt")
    stems = set(map(stem_of, tree.images)) if files else set()
    files = [f for f in files if label_stem(f) not in stems and not _NO_LABELS.search(stem_of(f))]
    files = [file for file in files if folded(name_of(file)) not in mask_names.FILE_NAMES]
    finder = _Finder(tree)
    tables = [_Table(tree, file, finder, options) for file in files[:_MAX_TABLES]]
    return [row for table in tables for row in table.read()]


def parse(text: str, separator: str) -> list[list[str]]:
    """Return the cells as text, without the space around them, and without empty rows."""
    import pandas as pd

    lines = re.sub('"[^"]*"', "x", text).splitlines()
    split = re.compile(separator.replace("|", r"\|")).split
    width = max(map(len, map(split, lines)), default=1)
    if width > _MAX_COLUMNS:
        raise ValueError(f"it has over {_MAX_COLUMNS} columns. Remove some")
    try:
        frame = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            names=range(width),
            index_col=False,
            dtype=str,
            na_filter=False,
            skipinitialspace=True,
        )
    except (ValueError, csv.Error) as error:
        raise ValueError(str(error).rpartition("C error: ")[2].strip()) from None
    rows = ([cell.strip() for cell in row] for row in frame.to_numpy().tolist())
    return list(filter(any, rows))


class _Finder:
    """Finds the images that a cell names, by as much of the end of its path as any has."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.find = cache(self._find)

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for image in self._tree.images:
            steps = folded(without_suffix(image)).split("/")
            for start in range(len(steps)):
                found["/".join(steps[start:])].append(image)
        return found

    def _find(self, cell: str) -> tuple[list[str], bool]:
        """Return them, and whether one path is the very end of the other."""
        path = folded(cell).replace("\\", "/").removeprefix("./")
        suffix = suffix_of(path) if suffix_of(path) in IMAGE_SUFFIXES else ""
        steps = path.removesuffix(suffix).split("/")
        for start in range(len(steps)):
            if found := self._by_tail.get("/".join(steps[start:])):
                found = _narrowed(found, lambda image: suffix_of(image) == suffix)
                return found, not start or found[0].count("/") == len(steps) - start - 1
        # A spreadsheet drops the zeros before a number.
        is_number = path.isascii() and path.isdecimal()
        padded = (self._by_tail.get(path.zfill(width)) for width in range(2, 13) if is_number)
        return next(filter(None, padded), []), True


class _Table:
    def __init__(self, tree: Tree, file: str, finder: _Finder, options: DatasetOptions) -> None:
        self._tree = tree
        self._file = file
        self._finder = finder
        self._options = options

    def read(self) -> list[Row]:
        start = self._tree.start_of(self._file, 1 << 20)
        layout = None if re.search(BOX_COLUMNS, start[:4096]) else self._find_layout(start)
        if not layout:
            return []
        # Other columns, such as a comment's, may be in a code page and do no harm.
        text = self._tree.read(self._file, MAX_MEGABYTES, partial(decode_text, errors="replace"))
        try:
            return self._rows(parse(text, layout[0]), layout[1]) if text else []
        except ValueError as error:
            self._tree.error("bad-table", self._file, f"This table cannot be read: {error}.")
            return []

    def _find_layout(self, start: str) -> tuple[str, int] | None:
        """Return the separator and the column that name the most images."""
        sample = "\n".join(start.splitlines()[:_SAMPLE_ROWS])
        if sample.count('"') % 2:  # It ends inside a cell.
            sample = sample.replace('"', "")
        scores = {}
        for order, separator in enumerate(_SEPARATORS):
            try:
                rows = parse(sample, separator)
            except ValueError:
                continue
            for place, cells in enumerate(zip(*rows, strict=True)):
                found = {cell for cell in map(_without_class, set(cells)) if self._is_image(cell)}
                is_path = any(suffix_of(cell) in IMAGE_SUFFIXES for cell in found)
                is_mask = any(map(MASK_HEADING.fullmatch, map(words.letters, cells[:1])))
                if is_path or len(found) > len(rows) / 2:
                    rank = is_path, len(found), not is_mask, not "".join(found).isdecimal()
                    scores[separator, place] = *rank, bool(cells[0]), -order, -place
        return max(scores, key=scores.__getitem__, default=None)

    def _is_image(self, cell: str) -> bool:
        return bool(self._finder.find(cell)[0])

    def _rows(self, cells: list[list[str]], place: int) -> list[Row]:
        def is_data(row: list[str]) -> bool:
            name = _without_class(row[place])
            return suffix_of(name) in IMAGE_SUFFIXES or self._is_image(name)

        first = next((number for number, row in enumerate(cells) if is_data(row)), 0)
        above = (row for row in cells[:first] if row[place] and not row[place].startswith("sep="))
        # A title may stand above the headings, and a missing image below them.
        headings = max(above, key=lambda row: sum(map(bool, row)), default=[""] * len(cells[0]))
        body = [row for row in cells[first:] if row[place] and row != headings]
        others = list(map(Column, headings, zip(*body, strict=True)))
        files = others.pop(place).cells
        columns = Columns(others, self._options)
        classes = columns.classes or (columns.runs and list(map(_class_in, files)))
        has_labels = classes or columns.masks
        has_splits = columns.splits or names.split_of_file(self._file)
        if not has_labels and (columns.unused or not has_splits):  # Those may be labels.
            self._tree.opened.discard(self._file)
        if not (has_labels or has_splits):
            return []
        if any("\ufffd" in cell for cell in (*files, *(classes or ()))):
            raise ValueError("its names are not Unicode. Save it as CSV UTF-8")
        classes = classes and [name and _class_name(name, bool(columns.runs)) for name in classes]
        fields = classes, columns.splits, columns.masks, columns.runs
        blank: Sequence[str | None] = [None] * len(files)
        filled = zip(files, *(blank if field is None else field for field in fields), strict=True)
        rows = [Row(_without_class(file), self._file, *rest) for file, *rest in filled]
        return list(self._located(rows))

    def _located(self, rows: list[Row]) -> Iterator[Row]:
        """Put files in place of the cells. An image that a row names exactly is no other row's."""
        found = [self._finder.find(row.image) for row in rows]
        claimed = {images[0] for images, is_exact in found if is_exact and len(images) == 1}
        own_split = names.split_of_file(self._file)
        missing = []
        for row, (images, is_exact) in zip(rows, found, strict=True):
            if self._tree.problems.counts["ambiguous-image"] >= _MAX_FAULTS:
                return
            images = self._likeliest([one for one in images if is_exact or one not in claimed], row)
            if not images:
                missing.append(row.image)
            elif len(set(map(folder_of, images))) > 1:
                choice = " or ".join(images[:2])
                message = f"The image {row.image!r:.200} could be {choice}. Give its folder too."
                self._tree.error("ambiguous-image", self._file, message)
            else:
                masks = self._likeliest(self._finder.find(row.mask)[0], row) if row.mask else []
                masks = _narrowed([mask for mask in masks if mask != images[0]], _is_in_masks)
                if row.mask and not masks:
                    message = f"Its mask {row.mask!r:.200} is missing. Restore it."
                    self._tree.error("missing-image", self._file, message)
                split = row.split or names.split_of_folder(folder_of(images[0])) or own_split
                yield row._replace(image=images[0], split=split, mask=next(iter(masks), None))
        if missing:
            message = (
                f"{len(missing):,} row(s) name an image that is not in the dataset, such as "
                f"{missing[0]!r:.200}. Restore those, or remove the rows."
            )
            self._tree.warn("missing-image", self._file, message)

    def _likeliest(self, images: list[str], row: Row) -> list[str]:
        if len(images) < 2:
            return images
        split = row.split or names.split_of_file(self._file)
        below = f"{folder_of(self._file)}/"
        images = _narrowed(images, lambda image: image.startswith(below))
        images = _narrowed(images, lambda image: names.split_of_folder(folder_of(image)) == split)
        images = _narrowed(images, lambda image: row.class_name in image.split("/"))
        return images if row.mask else _narrowed(images, lambda image: not _is_in_masks(image))


def _narrowed(images: list[str], is_likely: Callable[[str], bool]) -> list[str]:
    return (len(images) > 1 and list(filter(is_likely, images))) or images


def _is_in_masks(file: str) -> bool:
    return any(re.fullmatch(words.MASK, word) for word in words.words_of(folder_of(file)))


def _without_class(cell: str) -> str:
    match = _WITH_CLASS.fullmatch(cell)
    return match[1] if match and suffix_of(match[1]) in IMAGE_SUFFIXES else cell


def _class_in(cell: str) -> str:
    return cell.removeprefix(_without_class(cell)).removeprefix("_")


def _class_name(cell: str, is_of_a_mask: bool) -> str:
    name = class_name(re.sub(r"^(\d+)[.,]0$", r"\1", cell))
    return f"class_{name}" if is_of_a_mask and name.isdecimal() else name
