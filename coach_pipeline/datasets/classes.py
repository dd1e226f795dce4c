"""Matches the parts' categories by name, since their ids need not agree."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from coach_pipeline.datasets.formats.parts import Category, Part
from coach_pipeline.datasets.index.tree import Tree
from coach_pipeline.datasets.options import DatasetOptions
from coach_runtime.images.detections import Id

# The classes of earlier versions, in the current one's order. A classifier's have no ids.
KnownIds = Mapping[str, Id | None]


def is_placeholder(name: str) -> bool:
    return name.strip("_").lower() == "background" or name == "__ignore__"


def _used(part: Part) -> list[Category]:
    places = {label.category for entry in part.entries for label in entry.labels}
    return [part.categories[place] for place in sorted(places)]


class Classes:
    def __init__(
        self, tree: Tree, parts: Sequence[Part], options: DatasetOptions, known_ids: KnownIds
    ) -> None:
        self._new_name = options.new_name
        self._known_ids = known_ids
        categories = [category for part in parts for category in part.categories]
        labelled = {category.name for part in parts for category in _used(part)}
        # What nothing is labelled with: Roboflow's parent category, and labelme's background.
        dummies = {c.parent for c in categories if c.parent != c.name}
        dummies |= {c.name for c in categories if is_placeholder(c.name)}
        dummies -= labelled
        names = (self._new_name(c.name) for c in categories if c.name not in dummies)
        self.names = list(dict.fromkeys(filter(None, names)))
        if not any(part.has_own_ids for part in parts):
            places = {name: place for place, name in enumerate(known_ids)}
            self.names.sort(key=lambda name: places.get(name, len(places)))
        self._label_of = {name: label for label, name in enumerate(self.names)}

        known = {category.name for category in categories} | {*options.rename.values()}
        if parts and (unknown := [n for n in (*options.rename, *options.ignore) if n not in known]):
            message = (
                f"`rename` or `ignore` names {unknown[0]!r}, which is no class. Check coach.yaml."
            )
            tree.warn("unknown-class", "", message)
        spellings: dict[str, str] = {}
        for name in self.names:
            twin = spellings.setdefault(name.casefold(), name)
            if twin != name:
                message = f"{twin!r} and {name!r} differ only in case. Merge them with `rename`."
                tree.warn("similar-classes", "", message)
        for part in parts:
            first: dict[str, Category] = {}
            for category in _used(part):
                other = first.setdefault(category.name, category)
                if other is not category:
                    tree.error(
                        "duplicate-class",
                        part.origin,
                        f"The categories {other.id} and {category.id} are both named "
                        f"{category.name!r}. Rename one, or label with only one.",
                    )

    def labels(self, part: Part) -> list[int | None]:
        """Return the class of each of the part's categories, if it has one."""
        return [self._label_of.get(self._new_name(c.name) or "") for c in part.categories]

    def own_ids(self, part: Part) -> list[Id]:
        """Return the part's id for each class. A class that it does not list gets a free one."""
        if not part.has_own_ids and any(id_ is not None for id_ in self._known_ids.values()):
            return ids_for(self.names, [], self._known_ids)
        used = set(_used(part))
        ids = dict[str | None, Id]()
        # Roboflow's dummy can share its name with a real class. A merged class keeps its own id.
        for c in sorted(
            part.categories, key=lambda c: (c.name not in self._label_of, c not in used)
        ):
            ids.setdefault(self._new_name(c.name), c.id)
        taken = {str(category.id) for category in part.categories}
        free = (id_ for id_ in count(1) if str(id_) not in taken)
        return [ids[name] if name in ids else next(free) for name in self.names]


def ids_for(names: Sequence[str], taken: Iterable[Id], known_ids: KnownIds) -> list[Id]:
    """Return the id that each class had. A new class gets one that no class has ever had."""
    used = set(map(str, taken))
    kept = {n: id_ for n, id_ in known_ids.items() if id_ is not None and str(id_) not in used}
    numbers = [int(id_) for id_ in (*used, *map(str, kept.values())) if id_.isdecimal()]
    free = count(max(numbers, default=0) + 1)
    return [kept[name] if name in kept else next(free) for name in names]


def changed_ids(ids: Mapping[str, Id], known_ids: KnownIds) -> str | None:
    """Return a warning if any class has another id than it had."""
    changes = [
        f"{name} from {known_ids[name]} to {id_}"
        for name, id_ in ids.items()
        if known_ids.get(name) is not None and str(known_ids[name]) != str(id_)
    ]
    if not changes:
        return None
    return (
        f"Class ids have changed since the last promoted model: {', '.join(changes):.500}. "
        "Restore them in the labels, or update whatever reads the ids, such as a PLC."
    )


def class_ids_of(fields: dict[str, Any]) -> KnownIds:
    """Read a manifest's classes. A model of good parts alone has none to keep."""
    classes = fields.get("classes", [])
    if "good_classes" in fields:
        return dict.fromkeys(classes if classes != fields["good_classes"] else ())
    return {class_["name"]: class_["id"] for class_ in classes}
