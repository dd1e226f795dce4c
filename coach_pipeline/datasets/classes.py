"""Matches the splits' categories by name, since their ids need not agree."""

from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from coach_pipeline.contract.labels import Id
from coach_pipeline.datasets.coco import CocoFile, id_key
from coach_pipeline.datasets.problems import Problems


def find_classes(files: Mapping[Path, CocoFile]) -> list[str]:
    """Every category's name, but for Roboflow's dummy: a parent that nothing is labelled with."""
    categories = [category for coco in files.values() for category in coco.categories]
    parents = {c.supercategory for c in categories if c.supercategory != c.name}
    labelled = set()
    for coco in files.values():
        used = {id_key(annotation.category_id) for annotation in coco.annotations}
        labelled |= {c.name for c in coco.categories if id_key(c.id) in used}
    names = dict.fromkeys(category.name for category in categories)
    return [name for name in names if name in labelled or name not in parents]


def own_ids(coco: CocoFile, classes: Sequence[str], path: Path, problems: Problems) -> list[Id]:
    """This file's id for each class. A class that it does not list gets an id that is free."""
    used = {id_key(annotation.category_id) for annotation in coco.annotations}
    ids: dict[str, Id] = {}
    # Roboflow's dummy can share its name with a real class, and comes before it.
    for category in coco.categories:
        if category.name not in ids or id_key(ids[category.name]) not in used:
            ids[category.name] = category.id
        elif id_key(category.id) in used:
            problems.error(
                "duplicate-class",
                path,
                f"The categories {ids[category.name]} and {category.id} are both named "
                f"{category.name!r}. Rename one, or label with only one.",
            )
    taken = {id_key(category.id) for category in coco.categories}
    free = (id_ for id_ in count(1) if id_key(id_) not in taken)
    return [ids[name] if name in ids else next(free) for name in classes]
