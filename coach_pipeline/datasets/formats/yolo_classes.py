"""YOLO's lists of class names. labelImg writes one in each folder, each in an order of its own."""

from itertools import count
from typing import Any

from coach_pipeline.datasets.formats import parts
from coach_pipeline.datasets.formats.parts import Category
from coach_pipeline.datasets.index.names import split_of_folder
from coach_pipeline.datasets.index.tree import Tree, folder_of

_NAMES = ("classes.txt", "obj.names", "_darknet.labels", "classes.names")
_MAX_MEGABYTES = 1


def name_lists(tree: Tree) -> list[str]:
    """The training split's first."""
    files = [file for name in _NAMES for file in tree.by_name.get(name, ())]
    files = files or tree.ending_in(".names")
    return sorted(files, key=lambda file: split_of_folder(folder_of(file)) not in ("train", None))


def categories_of(data: Any) -> list[Category]:
    """Raises ValueError."""
    names = data.get("names") if isinstance(data, dict) else None
    if not (names and isinstance(names, list | dict)):
        raise ValueError("it does not name the classes. Add them, as in `names: [scratch, dent]`.")
    try:
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        found = {int(id_): parts.class_name(name) for id_, name in numbered}
    except (ValueError, TypeError) as error:
        raise ValueError(f"in `names`, {error}. Give each class's number a name.") from None
    if len(found) != len(names):
        raise ValueError("in `names`, a number is given twice. Give each class its own.")
    return [Category(id_, name) for id_, name in sorted(found.items())]


class ClassLists:
    """A label file follows the nearest list above it. Classes keep the first list's numbers."""

    def __init__(self, tree: Tree, first: str, in_yaml: list[Category] | None = None) -> None:
        self._tree = tree
        self.categories = in_yaml or self._read(first)
        self._first: dict[Any, int] = {c.id: place for place, c in enumerate(self.categories)}
        self._by_folder = {folder_of(first): self._first}
        for file in name_lists(tree):
            if in_yaml:
                self._require_agreement(file, first)
            elif folder_of(file) not in self._by_folder:
                self._by_folder[folder_of(file)] = {c.id: self._place(c) for c in self._read(file)}

    def places_for(self, file: str) -> dict[Any, int]:
        """Where in `categories` each of that file's class numbers is."""
        while file and (file := folder_of(file)) not in self._by_folder:
            pass
        return self._by_folder.get(file, self._first)

    def _read(self, file: str) -> list[Category]:
        if (text := self._tree.read_text(file, _MAX_MEGABYTES)) is None:
            return []
        try:
            return categories_of({"names": text.rstrip().splitlines()})
        except ValueError as error:
            self._tree.error("not-yolo", file, f"{str(error)[0].upper()}{str(error)[1:]}")
            return []

    def _place(self, category: Category) -> int:
        names, ids = [c.name for c in self.categories], {c.id for c in self.categories}
        if category.name in names:
            return names.index(category.name)
        self.categories.append(Category(next(n for n in count() if n not in ids), category.name))
        return len(names)

    def _require_agreement(self, file: str, yaml: str) -> None:
        """Other names can be translations, but the same ones in another order cannot."""
        ids = {category.name: category.id for category in self.categories}
        lines = self._tree.start_of(file, 1 << 16).decode("utf-8-sig", "replace").splitlines()
        for id_, name in enumerate(map(str.strip, lines)):
            if ids.get(name, id_) != id_:
                message = (
                    f"It gives {name!r} the number {id_}, and {yaml} gives it {ids[name]}. Remove "
                    "the one that the labels were not made with."
                )
                self._tree.error("conflicting-classes", file, message)
                return
