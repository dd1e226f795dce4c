"""Tells which of a table's columns hold classes, splits and masks."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from coach_pipeline.datasets.index import names, words
from coach_pipeline.datasets.index.tree import suffix_of
from coach_pipeline.datasets.options import DatasetOptions
from coach_runtime.images.decoding import IMAGE_SUFFIXES

GOOD = "good"  # The class of an image that has no label of a defect.
MASK_HEADING = re.compile(f".*{words.MASK}.*")

_MAX_CLASSES = 50  # In a column with no heading.
_KIND = words.any_of(
    """label labels class classes category target result status quality verdict judgement judgment
    condition grade gt truth groundtruth Klasse Kategorie Ergebnis Befund Bewertung Zustand classe
    étiquette résultat clase etiqueta resultado esito
    ラベル クラス 判定 結果 分類 标签 类别 结果 라벨 판정"""
)
_DETAIL = "(?:name|id|type|typ|art|code|kind)"
_CLASS_HEADING = re.compile(f"(?:true|{words.DEFECT})?{_KIND}{_DETAIL}?|{words.DEFECT}{_DETAIL}?")
_PREDICTED = re.compile("pred|model|auto|score")
_RUNS_HEADING = re.compile(".*rle.*|runs|runlengths?|segmentation|annotation|mask")
_RUNS = re.compile(r"\[?\d+,? +\d+")
_NO_RUNS = ("", "-1", "nan", "na", "none", "[]")
_TICKS = {
    **dict.fromkeys(["1", "1.0", "1,0", "true", "yes", "y", "x", "wahr", "ja", "vrai"], True),
    **dict.fromkeys(["0", "0.0", "0,0", "false", "no", "n", "falsch", "nein", "faux"], False),
    **dict.fromkeys(["none", "-"], False),
}


@dataclass(frozen=True, eq=False)
class Column:
    heading: str
    cells: Sequence[str]

    @cached_property
    def word(self) -> str:
        return words.letters(self.heading).removeprefix("is").removeprefix("has")

    @cached_property
    def values(self) -> set[str]:
        return set(self.cells) - {""}

    @property
    def is_ticks(self) -> bool:
        return all(value.lower() in _TICKS for value in self.values)


class Columns:
    """Each attribute has a value for every row, or is None. Raises ValueError for a bad table."""

    def __init__(self, columns: Iterable[Column], options: DatasetOptions) -> None:
        self._options = options
        self.unused = [column for column in columns if column.values or column.heading]
        runs = self._take(_holds_runs)
        self.runs = runs and ["" if cell.lower() in _NO_RUNS else cell for cell in runs]
        masks = self._take(_holds_masks)
        self.masks = masks and [cell if _is_a_picture(cell) else "" for cell in masks]
        splits = self._take(_holds_splits)
        self.splits = splits and [cell and _split_of(cell) for cell in splits]
        self.classes = self._classes()

    def _take(self, is_wanted: Callable[[Column], bool]) -> Sequence[str] | None:
        column = next(filter(is_wanted, self.unused), None)
        if column:
            self.unused.remove(column)
        return column.cells if column else None

    def _classes(self) -> Sequence[str] | None:
        """Return the one column that has the classes, or what columns of ticks say."""
        columns = [c for c in self.unused if c.values and not _PREDICTED.search(c.word)]
        named = [c for c in columns if _CLASS_HEADING.fullmatch(c.word)]
        if self.runs:
            return named[0].cells if named else None
        labels = [c for c in named if c.word in ("label", "class") and not c.is_ticks]
        # A column such as `lighting` may say `normal` too.
        with_good = [
            column
            for column in labels or columns
            if any(map(self._options.is_good, column.values))
            if column in named or len(columns) == 1 or any(map(names.is_defect_name, column.values))
        ]
        if with_good:
            return self._agreed(with_good)
        ticks = [c for c in columns if c.is_ticks and c.heading]
        verdicts = [
            c for c in ticks if self._options.is_good(c.word) or names.is_faulty_name(c.word)
        ]
        if len(columns) == len(ticks) > 1 and all(column in verdicts for column in named):
            return self._ticked(ticks)
        if verdicts:
            return self._ticked(verdicts[:1])
        if named:
            return _with_good_for_none(max(named, key=lambda c: (c in labels, not c.is_ticks)))
        is_bare = len(columns) == 1 and not columns[0].heading
        return columns[0].cells if is_bare and len(columns[0].values) <= _MAX_CLASSES else None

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


def ticked_class(ticks: Mapping[str, bool], options: DatasetOptions) -> str:
    """Return an image's class, from a box to tick for each. With none, it may be unlabelled."""
    ticked = sorted(name for name, is_ticked in ticks.items() if is_ticked)
    faulty = [name for name in ticked if not options.is_good(name)]
    if ticked:
        return "+".join(faulty or ticked[:1])
    if any(map(options.is_good, ticks)):
        return f"not {next(iter(ticks))}" if len(ticks) == 1 else ""
    return GOOD


def _with_good_for_none(column: Column) -> Sequence[str]:
    """Return the cells. Under a heading such as `defect`, `none` and 0 mean a good part."""
    if not re.match(words.DEFECT, column.word):
        return column.cells
    return [GOOD if _TICKS.get(cell.lower()) is False else cell for cell in column.cells]


def _holds_runs(column: Column) -> bool:
    values = [value for value in column.values if value.lower() not in _NO_RUNS]
    is_likely = _RUNS_HEADING.fullmatch(column.word) or any(v.count(" ") > 4 for v in values)
    has_runs = bool(values and is_likely) and all(map(_RUNS.match, values))
    return has_runs or column.word == "encodedpixels"


def _holds_masks(column: Column) -> bool:
    may_be_masks = not column.heading or MASK_HEADING.fullmatch(column.word)
    return bool(may_be_masks) and any(map(_is_a_picture, column.values))


def _is_a_picture(cell: str) -> bool:
    return suffix_of(cell) in IMAGE_SUFFIXES


def _holds_splits(column: Column) -> bool:
    are_known = map(bool, map(_split_named, column.values))
    return bool(column.values) and (any if column.word in ("split", "subset") else all)(are_known)


def _split_named(value: str) -> str | None:
    return "valid" if value.lower() == "dev" else names.split_of_folder(value)


def _split_of(value: str) -> str:
    if split := _split_named(value):
        return split
    raise ValueError(f"{value!r:.40} is no split. Write train, valid or test")
