"""Tables with a row for each image, as spreadsheets save them: its class, split or mask."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from coach_pipeline.datasets.formats.parts import Row
from coach_pipeline.datasets.index import names, words
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    label_stem,
    stem_of,
    suffix_of,
    without_suffix,
)
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.text import class_name, decode_text
from coach_runtime.images.decoding import IMAGE_SUFFIXES

MAX_MEGABYTES = 500
GOOD = "good"  # The class of an image for which a table ticks no defect.
BOX_COLUMNS = r"(?i)x_?min|bbox|\bx1\b|x_?cent|\.(jpe?g|png)([,;\t]\d+){4}[,;\t]"

_SEPARATORS = (",", ";", "\t", "|", r"\s+")
_MAX_TABLES = 100
_MAX_COLUMNS = 500
_SAMPLE_ROWS = 2000
_MAX_CLASSES = 50  # In a column with no heading.
_NO_TABLE = re.compile(r"readme|licen[sc]e|submission|labelmap|label_colors|class(es|_names)")
_KIND = words.any_of(
    """label labels class classes category target result status quality verdict judgement judgment
    condition grade gt groundtruth Klasse Kategorie Ergebnis Befund Bewertung Zustand classe
    étiquette résultat clase etiqueta resultado esito
    ラベル クラス 判定 結果 分類 标签 类别 结果 라벨 판정"""
)
_DETAIL = "(?:name|id|type|typ|art|code|kind)"
_CLASS_HEADING = re.compile(f"(?:true|{words.DEFECT})?{_KIND}{_DETAIL}?|{words.DEFECT}{_DETAIL}?")
_PREDICTED = re.compile("pred|model|auto|score")
_RUNS_HEADING = re.compile("encodedpixels|.*rle.*|runs|runlengths?|segmentation|annotation|mask")
_RUNS = re.compile(r"\[?\d+,? +\d+(,? +\d+,? +\d+)*\]?")
_MASK_HEADING = re.compile(f".*{words.MASK}.*")
_NO_MASK = ("", "-1", "nan", "na", "none", "[]")
_WITH_CLASS = re.compile(r"(.+\.[A-Za-z]+)_(\w+)")  # As in Severstal's ImageId_ClassId.
_TICKS = {
    **dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "y", "x", "wahr", "ja", "vrai"], True),
    **dict.fromkeys(["0", "0.0", "0,0", "false", "no", "n", "falsch", "nein", "faux"], False),
    **dict.fromkeys(["none", "-"], False),
}


class Column(NamedTuple):
    heading: str
    cells: Sequence[str]

    @property
    def word(self) -> str:
        return words.letters(self.heading).removeprefix("is").removeprefix("has")

    @property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    @property
    def is_ticks(self) -> bool:
        return bool(self.values) and all(value.lower() in _TICKS for value in self.values)


def read(tree: Tree, options: DatasetOptions) -> list[Row]:
    """Return the rows of every table that names images. One that is not understood stays unread."""
    files = tree.ending_in(".csv", ".tsv", ".tab", ".txt")
    stems = set(map(stem_of, tree.images)) if files else set()
    files = [f for f in files if label_stem(f) not in stems and not _NO_TABLE.search(stem_of(f))]
    finder = _Finder(tree)
    tables = [_Table(tree, file, finder, options) for file in files[:_MAX_TABLES]]
    return [row for table in tables for row in table.read()]


def ticked_class(ticks: Mapping[str, bool], options: DatasetOptions) -> str:
    """Return an image's class, from a box to tick for each. With none, it may be unlabelled."""
    ticked = sorted(name for name, is_ticked in ticks.items() if is_ticked)
    faulty = [name for name in ticked if not options.is_good(name)]
    if ticked:
        return "+".join(faulty or ticked[:1])
    if any(map(options.is_good, ticks)):
        return f"not {next(iter(ticks))}" if len(ticks) == 1 else ""
    return GOOD


def parse(text: str, separator: str) -> list[list[str]]:
    """Return the cells as text, without the space around them, and without empty rows."""
    import pandas as pd

    lines = text.splitlines()
    width = max((len(re.findall(separator.replace("|", r"\|"), line)) for line in lines), default=0)
    try:
        frame = pd.read_csv(
            io.StringIO(text),
            sep=separator,
            names=range(min(width + 1, _MAX_COLUMNS)),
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

    @cached_property
    def _by_tail(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for image in self._tree.images:
            steps = folded(without_suffix(image)).split("/")
            for start in range(len(steps)):
                found["/".join(steps[start:])].append(image)
        return found

    def find(self, cell: str) -> tuple[list[str], bool]:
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
        self._columns: list[Column] = []  # Those that have no use yet.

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
        scores = {}
        for order, separator in enumerate(_SEPARATORS):
            try:
                rows = parse(
                    sample.replace('"', "") if sample.count('"') % 2 else sample, separator
                )
            except ValueError:
                continue
            for place, cells in enumerate(zip(*rows, strict=True)):
                found = {cell for cell in map(_without_class, set(cells)) if self._is_image(cell)}
                is_path = any(suffix_of(cell) in IMAGE_SUFFIXES for cell in found)
                is_mask = any(map(_MASK_HEADING.fullmatch, map(words.letters, cells[:1])))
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
        self._columns = list(map(Column, headings, zip(*body, strict=True)))
        files = self._columns.pop(place).cells
        self._columns = [column for column in self._columns if column.values or column.heading]
        blank = [None] * len(body)

        runs = self._take(_holds_runs)
        masks = self._take(self._holds_masks)
        splits = self._take(_holds_splits)
        classes = self._classes(has_runs=bool(runs))
        if runs and not classes:
            classes = [_class_in(file) for file in files]
        if not (classes or runs or masks or splits or names.split_of_file(self._file)):
            self._tree.opened.discard(self._file)
            return []
        if not (classes or runs or masks) and self._columns:  # One of those may hold the labels.
            self._tree.opened.discard(self._file)
        if any("\ufffd" in cell for cell in (*files, *(classes or ()))):
            raise ValueError("its names are not Unicode. Save it as CSV UTF-8")

        rows = [
            Row(
                _without_class(file),
                self._file,
                name and _class_name(name, bool(runs)),
                _split_of(split) if split else None,
                mask if mask and mask.lower() not in _NO_MASK else None,
                text if text is None or text.lower() not in _NO_MASK else "",
            )
            for file, name, split, mask, text in zip(
                files, classes or blank, splits or blank, masks or blank, runs or blank, strict=True
            )
        ]
        return list(self._located(rows))

    def _take(self, is_wanted: Callable[[Column], bool]) -> Sequence[str] | None:
        column = next(filter(is_wanted, self._columns), None)
        if column:
            self._columns.remove(column)
        return column.cells if column else None

    def _holds_masks(self, column: Column) -> bool:
        paths = [cell for cell in column.cells[:_SAMPLE_ROWS] if suffix_of(cell) in IMAGE_SUFFIXES]
        is_named = not column.heading or _MASK_HEADING.fullmatch(column.word)
        has_paths = paths or any(suffix_of(cell) in IMAGE_SUFFIXES for cell in column.values)
        return bool(is_named and has_paths)

    def _classes(self, has_runs: bool) -> Sequence[str] | None:
        """Return each row's class, if one column, or one of ticks for each class, surely has it."""
        options = self._options
        columns = [c for c in self._columns if c.values and not _PREDICTED.search(c.word)]
        with_good = [c for c in columns if any(map(options.is_good, c.values))]
        named = [c for c in columns if _CLASS_HEADING.fullmatch(c.word)]
        ticks = [c for c in columns if c.is_ticks and c.heading]
        verdicts = [c for c in ticks if options.is_good(c.word) or names.is_faulty_name(c.word)]
        if with_good:
            return self._agreed([c for c in with_good if c.word in ("label", "class")] or with_good)
        is_one_hot = len(columns) == len(ticks) > 1 and all(c in verdicts for c in named)
        if is_one_hot and not has_runs:
            return self._ticked(ticks)
        if verdicts and not has_runs:
            return self._ticked(verdicts[:1])
        if named:
            column = max(named, key=lambda one: not one.is_ticks)
            is_defect = re.match(words.DEFECT, column.word) and not has_runs
            return [
                GOOD if is_defect and _TICKS.get(c.lower()) is False else c for c in column.cells
            ]
        if len(columns) == 1 and not columns[0].heading and len(columns[0].values) <= _MAX_CLASSES:
            return columns[0].cells
        return None

    def _agreed(self, columns: list[Column]) -> Sequence[str]:
        """Return the column that says most, if all agree on which parts are good."""
        best = max(columns, key=lambda column: (sum(map(bool, column.cells)), len(column.values)))
        is_good = self._options.is_good
        for other in columns:
            pairs = set(zip(best.cells, other.cells, strict=True))
            if any(a and b and is_good(a) != is_good(b) for a, b in pairs):
                raise ValueError(
                    f"its columns {best.heading!r:.40} and {other.heading!r:.40} disagree on which "
                    "parts are good. Name the right one `label`"
                )
        return best.cells

    def _ticked(self, columns: list[Column]) -> list[str]:
        """Return each row's class. An empty cell is no tick only where a table writes no zeros."""
        headings = [re.sub(r"(?i)^(is|has)[-_ ]", "", column.heading) for column in columns]
        has_zeros = any(not _TICKS[cell.lower()] for column in columns for cell in column.values)
        found = {}
        rows = list(zip(*(column.cells for column in columns), strict=True))
        for cells in set(rows):
            ticks = (_TICKS.get(cell.lower(), False) for cell in cells)
            name = ticked_class(dict(zip(headings, ticks, strict=True)), self._options)
            found[cells] = name if any(cells) or not has_zeros else ""
        return [found[cells] for cells in rows]

    def _located(self, rows: list[Row]) -> Iterator[Row]:
        """Put files in place of the cells. An image that a row names exactly is no other row's."""
        found = [self._finder.find(row.image) for row in rows]
        claimed = {images[0] for images, is_exact in found if is_exact and len(images) == 1}
        own_split = names.split_of_file(self._file)
        missing = []
        for row, (images, is_exact) in zip(rows, found, strict=True):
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


def _holds_runs(column: Column) -> bool:
    values = [value for value in column.values if value.lower() not in _NO_MASK]
    if column.word == "encodedpixels":
        return True
    is_named = _RUNS_HEADING.fullmatch(column.word) or any(v.count(" ") > 4 for v in values)
    return bool(values and is_named) and all(_RUNS.match(value[:40]) for value in values)


def _holds_splits(column: Column) -> bool:
    known = [value for value in column.values if _split_named(value)]
    return bool(known) and (column.word in ("split", "subset") or len(known) == len(column.values))


def _split_named(value: str) -> str | None:
    return "valid" if value.lower() in ("dev", "eval") else names.split_of_folder(value)


def _split_of(value: str) -> str:
    if split := _split_named(value):
        return split
    raise ValueError(f"{value!r:.40} is no split. Write train, valid or test")


def _without_class(cell: str) -> str:
    match = _WITH_CLASS.fullmatch(cell)
    return match[1] if match and suffix_of(match[1]) in IMAGE_SUFFIXES else cell


def _class_in(cell: str) -> str:
    return cell.removeprefix(_without_class(cell)).removeprefix("_")


def _class_name(cell: str, is_of_a_mask: bool) -> str:
    name = class_name(re.sub(r"^(\d+)[.,]0$", r"\1", cell))
    return f"class_{name}" if is_of_a_mask and name.isdecimal() else name
