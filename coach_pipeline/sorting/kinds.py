"""The classes that a photo can be given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from coach_pipeline.datasets.formats.masks import DEFAULT_CLASS
from coach_pipeline.datasets.formats.table_columns import GOOD
from coach_pipeline.datasets.index.tree import folded
from coach_pipeline.datasets.options import DatasetOptions
from coach_pipeline.datasets.text import class_name
from coach_runtime.errors import InputError
from coach_runtime.verdicts.results import Verdict

MAX_NAME = 60


@dataclass(frozen=True)
class Kinds:
    good: tuple[str, ...] = (GOOD,)
    faulty: tuple[str, ...] = (DEFAULT_CLASS,)
    # For a faulty part of no named kind. A model that tells kinds apart has none.
    unnamed: str | None = DEFAULT_CLASS
    needs_outlines: bool = False

    @classmethod
    def of_objects(cls, classes: Sequence[str]) -> Self:
        unnamed = classes[0] if len(classes) == 1 else None
        return cls(faulty=tuple(classes), unnamed=unnamed, needs_outlines=True)

    @classmethod
    def of_classes(cls, classes: Sequence[str], good: Sequence[str], takes_any: bool) -> Self:
        """With `takes_any`, the model needs no kind for a faulty part."""
        faulty = [name for name in classes if name not in good]
        if takes_any:
            return cls(tuple(good), tuple(dict.fromkeys([DEFAULT_CLASS, *faulty])))
        return cls(tuple(good), tuple(faulty), faulty[0] if len(faulty) == 1 else None)

    def with_names(self, names: Iterable[str], options: DatasetOptions) -> Self:
        """Add the classes that answers have brought."""
        new = [name for name in dict.fromkeys(names) if name not in (*self.good, *self.faulty)]
        good = (*self.good, *filter(options.is_good, new))
        faulty = (*self.faulty, *(name for name in new if name not in good))
        return replace(self, good=good, faulty=faulty)

    def suggested(self, verdict: Verdict, found: Sequence[str | None]) -> str | None:
        """Return the class that a model's verdict gives a photo, where it `found` those objects."""
        if verdict.verdict == "error":
            return None
        if found:
            return found[0]
        if verdict.label in (*self.good, *self.faulty):
            return verdict.label
        return next(iter(self.good), None) if verdict.verdict == "ok" else self.unnamed

    def spelling(self, name: str) -> str:
        """Return a typed name in its known spelling. Raise InputError if no class can have it."""
        try:
            name = class_name(name)
        except ValueError as error:
            raise InputError(f"{error}. Type the defect's name.") from None
        known = {folded(one): one for one in (*self.good, *self.faulty)}
        if folded(name) not in known and (len(name) > MAX_NAME or not name.isprintable()):
            raise InputError(f"A kind's name is one line, of at most {MAX_NAME} characters.")
        return known.get(folded(name), name)
