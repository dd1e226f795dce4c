"""Tells which of a dataset's folders are its classes.

They are those beside the folder of good parts, or else those below any that wrap them all. Splits,
dates, batches and folders such as images/ are passed over.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from coach_pipeline.datasets.index import names
from coach_pipeline.datasets.index.tree import folded, name_of
from coach_pipeline.datasets.options import DatasetOptions

Steps = tuple[str, ...]


class Doubt(NamedTuple):
    """A folder that may be a class, and may not."""

    folder: str
    cause: str


@dataclass
class ClassFolders:
    """Each mapping is by the path of a folder that holds images."""

    classes: dict[str, str] = field(default_factory=dict)  # "" for a folder that is in no class.
    splits: dict[str, str] = field(default_factory=dict)  # From names such as normal_test.
    doubts: dict[str, Doubt] = field(default_factory=dict)


def find_class_folders(
    folders: Iterable[str], options: DatasetOptions, needs_classes: bool = False
) -> ClassFolders:
    """With `needs_classes`, folders such as cam1 and cam2 are classes if no others are."""
    folders = set(folders)
    found = _Sorter(folders, options, keeps_batches=False).sort()
    if needs_classes and len(set(found.classes.values()) - {""}) < 2:
        return _Sorter(folders, options, keeps_batches=True).sort()
    return found


class _Sorter:
    def __init__(self, folders: set[str], options: DatasetOptions, keeps_batches: bool) -> None:
        self._options = options
        self._keeps_batches = keeps_batches
        self._found = ClassFolders()
        self._halves = self._split_names({name for one in folders for name in one.split("/")})
        self._steps = {folder: self._steps_of(folder) for folder in sorted(folders)}
        # For each place that has a folder of good parts, the names of the folders there.
        self._beside_good: dict[Steps, set[str]] = {
            steps[:depth]: set()
            for steps in self._steps.values()
            for depth, name in enumerate(steps)
            if self._is_good(name)
        }
        for steps in self._steps.values():
            for depth in self._depths(steps):
                self._beside_good[steps[:depth]].add(folded(steps[depth]))
        depths = map(len, self._beside_good)
        self._usual_depth = min(depths, default=_wrapper_count(self._steps.values()))

    def sort(self) -> ClassFolders:
        found = self._found
        for folder, steps in self._steps.items():
            depth = self._class_depth(steps)
            found.classes[folder] = steps[depth] if depth < len(steps) else ""
            if depth < len(steps):
                self._note_split(folder, steps[depth])
                self._check(folder, steps, depth)
        above_classes = {
            "/".join(folder.split("/")[:end])
            for folder, name in found.classes.items()
            if name
            for end in range(folder.count("/") + 1)
        }
        for folder in (folder for folder, name in found.classes.items() if not name):
            is_loose = folder in above_classes or names.split_of_folder(name_of(folder))
            if above_classes and not is_loose:
                cause = "Its name says nothing of its parts, and it has no class folders inside."
                found.doubts[folder] = Doubt(folder, cause)
        return found

    def _split_names(self, all_names: set[str]) -> dict[str, tuple[str, str]]:
        """Return the split and the class of each name such as normal_test."""
        unknown = (n for n in all_names if not names.split_of_folder(n))
        halves = {name: pair for name in unknown if (pair := names.split_and_class(name))}
        is_usual = any(self._is_good(rest) for _, rest in halves.values())
        known = set(map(folded, all_names))
        return {
            name: (split, rest)
            for name, (split, rest) in halves.items()
            if is_usual or folded(rest) in known
        }

    def _steps_of(self, folder: str) -> Steps:
        """Return the names on a folder's path that could be a class."""
        return tuple(map(self._class_name, filter(self._may_be_class, folder.split("/"))))

    def _class_name(self, name: str) -> str:
        is_whole = name not in self._halves or self._options.names(name)
        return name if is_whole else self._halves[name][1]

    def _may_be_class(self, name: str) -> bool:
        if not name or names.split_of_folder(name):
            return False
        is_batch = names.is_batch_name(name) and not self._keeps_batches
        return self._options.names(name) or not (is_batch or names.is_image_folder(name))

    def _is_good(self, name: str) -> bool:
        return self._options.is_good(self._options.new_name(name) or name)

    def _depths(self, steps: Steps) -> list[int]:
        """Return where on a path a folder lies beside a good one, or is one."""
        return [depth for depth in range(len(steps)) if steps[:depth] in self._beside_good]

    def _class_depth(self, steps: Steps) -> int:
        depths = self._depths(steps)
        first = min([*depths, self._usual_depth])
        if named := [d for d in range(first, len(steps)) if self._options.says_verdict(steps[d])]:
            return named[-1]
        if not depths:
            is_faulty = bool(steps) and names.is_faulty_name(steps[-1])
            return min(self._usual_depth, len(steps) - is_faulty)
        depth = depths[-1]
        if ignored := [d for d in range(depth) if not self._options.new_name(steps[d])]:
            return ignored[0]
        # As delivery/dent beside good/ and dent/.
        inner = steps[depth + 1 : depth + 2]
        is_wrapper = inner and folded(inner[0]) in self._beside_good[steps[:depth]]
        is_verdict = self._is_good(steps[depth]) or names.is_faulty_name(steps[depth])
        return depth + bool(is_wrapper and not is_verdict and not self._options.names(steps[depth]))

    def _note_split(self, folder: str, class_name: str) -> None:
        for name in folder.split("/"):
            if name in self._halves and self._class_name(name) == class_name:
                self._found.splits[folder] = self._halves[name][0]

    def _check(self, folder: str, steps: Steps, depth: int) -> None:
        """Note a doubt if anything suggests that the folder is not of the class that it got."""
        name = steps[depth]
        doubt = self._doubt_of_good(steps, depth) if self._is_good(name) else None
        if not (self._is_good(name) or self._options.names(name)):
            doubt = self._doubt_of_faulty(steps, depth)
        if doubt:
            path = folder.split("/")
            end = next(n for n, one in enumerate(path, 1) if self._class_name(one) == doubt[0])
            self._found.doubts[folder] = Doubt("/".join(path[:end]), doubt[1])

    def _doubt_of_good(self, steps: Steps, depth: int) -> tuple[str, str] | None:
        name = steps[depth]
        beside = self._beside_good.get(steps[:depth], set())
        for inner in steps[depth + 1 :]:
            is_a_class = folded(inner) in beside and not self._is_good(inner)
            if is_a_class or names.has_faulty_word(inner):
                return inner, f"It is named as faulty parts are, but lies inside {name}."
        if self._options.says_verdict(name):
            return None
        for outer in (steps[:d] for d in self._depths(steps) if d < depth):
            holder = steps[len(outer)]
            # As normal/ok is for dark/ok, where the outer folders are kinds of light.
            places = (
                p for p in self._beside_good if p and p[:-1] == outer and self._is_good(p[-1])
            )
            is_merged = any(folded(name) in self._beside_good[p] for p in (outer, *places))
            if not self._is_good(holder) and (names.has_faulty_word(holder) or not is_merged):
                return name, f"It is named as good parts are, but lies inside the class {holder}."
        return None

    def _doubt_of_faulty(self, steps: Steps, depth: int) -> tuple[str, str] | None:
        name = steps[depth]
        if names.is_defect_name(name):
            return None
        if names.has_good_word(name, is_lenient=not self._beside_good):
            return name, "Its name may mean good parts."
        if not self._beside_good:
            return None
        if names.split_and_class(name):
            return name, "Its name may mean a split."
        if names.is_unsorted_name(name):
            return name, "Its name says nothing of its parts."
        others = (
            beside
            for place, beside in self._beside_good.items()
            if not any(map(self._is_good, place))
        )
        outer = next(filter(self._is_good, steps[:depth]), None)
        if outer and not any(folded(name) in beside for beside in others):
            return name, f"It lies beside a folder of good parts, but also inside {outer}."
        return None


def _wrapper_count(all_steps: Collection[Steps]) -> int:
    """Return how many folders wrap all the images."""
    depth = 0
    while len(found := {steps[depth : depth + 1] for steps in all_steps}) == 1:
        (name,) = found.pop() or [""]
        is_last = all(len(steps) == depth + 1 for steps in all_steps)
        if not name or names.is_faulty_name(name) or (is_last and names.is_defect_name(name)):
            break
        depth += 1
    return depth
