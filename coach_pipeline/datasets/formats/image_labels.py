"""What a dataset without boxes says of each image: its class, its split and its masks.

Folders, tables, labelme's flags, CVAT's tags and mask files may each give a part of that.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from coach_pipeline.datasets.formats import cvat, labelme, table
from coach_pipeline.datasets.formats.class_folders import Doubt, find_class_folders
from coach_pipeline.datasets.formats.mask_files import find_masks
from coach_pipeline.datasets.formats.parts import Row
from coach_pipeline.datasets.formats.table_columns import ticked_class
from coach_pipeline.datasets.index import names
from coach_pipeline.datasets.index.tree import Tree, folded, folder_of, group_by
from coach_pipeline.datasets.index.words import letters
from coach_pipeline.datasets.options import DatasetOptions

_ONE_CLASS = "Fix the wrong one, or list the file under `exclude`."


class ImageLabels:
    def __init__(self, tree: Tree, options: DatasetOptions, needs_classes: bool = False) -> None:
        """With `needs_classes`, folders such as cam1 and cam2 are classes if no others are."""
        self._tree = tree
        self._options = options
        self._is_good = cache(lambda name: options.is_good(options.new_name(name) or name))
        self.rows = table.read(tree, options)
        self.format = "table" if self.rows else "folders"
        for name, read in (("labelme", labelme.read_flags), ("cvat", cvat.read_tags)):
            if ticks := read(tree):
                self.format = name
                self.rows += [
                    Row(image, origin, ticked_class(own, options)) for image, origin, own in ticks
                ]
        self.masks = find_masks(tree, options, {r.mask: r.image for r in self.rows if r.mask})
        self._report_passed_over()
        self.images = [image for image in tree.images if image not in self.masks]
        self.masks_of = group_by(self.masks.owners, lambda mask: self.masks.owners[mask].image)
        self.runs_of = group_by((r for r in self.rows if r.runs is not None), lambda r: r.image)

        self._folders = find_class_folders(map(folder_of, self.images), options, needs_classes)
        self._has_good_folder = any(map(self._is_good, set(self._folders.classes.values())))
        self.classes = {image: self._folders.classes[folder_of(image)] for image in self.images}
        self.has_class_rows = self._take_classes([r for r in self.rows if r.runs is None])
        self._unify_spellings()
        if self.has_regions and not self.has_class_rows and self._only_count(self.classes.values()):
            self.classes = dict.fromkeys(self.classes, "")
        self._splits = self._row_splits()
        self._marked = {self._place(image) for image in (*self.masks_of, *self.runs_of)}

    @property
    def has_regions(self) -> bool:
        return bool(self.masks_of or self.runs_of)

    def split_of(self, image: str) -> str | None:
        folder = folder_of(image)
        own = self._splits.get(image) or self._folders.splits.get(folder)
        rest = "train" if self._splits or self._folders.splits else None
        return own or names.split_of_folder(folder) or rest

    def has_marks(self, image: str) -> bool:
        """Tell whether it has a mask, even an empty one."""
        return image in self.masks_of or image in self.runs_of

    def is_called_good(self, image: str) -> bool:
        name = self.classes[image]
        return self._is_good(name) if name else names.is_in_good_folder(image)

    def is_good_unless_marked(self, image: str) -> bool:
        """Tell whether it is a good part if no mask marks anything in it."""
        name = self.classes[image]
        if name and (self._has_good_folder or self.has_class_rows or names.is_faulty_name(name)):
            return self._is_good(name)
        return self._place(image) in self._marked or self.is_called_good(image)

    def doubts(self) -> list[Doubt]:
        """Return the folders that may not be classes, where nothing else labels their images."""
        cause = "It is named as masks are, but holds photos."
        doubts = {folder: Doubt(folder, cause) for folder in self.masks.doubtful}
        doubts = self._folders.doubts | doubts
        listed = {row.image for row in self.rows if self.has_class_rows and row.class_name}
        unlabelled = (i for i in self.images if i not in listed and not self._is_by_masks(i))
        return sorted({doubts[folder] for folder in map(folder_of, unlabelled) if folder in doubts})

    def _report_passed_over(self) -> None:
        copies = self.masks.copies
        self._tree.opened.update(copies, self.masks.repeats)
        if copies:
            message = (
                f"{len(copies):,} photo(s) such as this are there in two formats. One is used."
            )
            self._tree.warn("copied-images", copies[0], message)

    def _only_count(self, folders: Iterable[str]) -> bool:
        """Tell whether the folders only number things, as kos01 and kos02 do, and class1 not."""
        own = set(folders) - {""}
        stems = set(map(letters, own))
        is_decided = self._has_good_folder or any(map(self._options.names, own))
        return len(own) > len(stems) == 1 and not (
            is_decided or stems & {"class", "type", "defect"}
        )

    def _is_by_masks(self, image: str) -> bool:
        return not self.classes[image] and self._place(image) in self._marked

    def _place(self, image: str) -> str | None:
        """Return where masks must lie for an image without one to count as good."""
        is_by_folder = self._has_good_folder or self.runs_of
        return folder_of(image) if is_by_folder else self.split_of(image)

    def _take_classes(self, rows: list[Row]) -> bool:
        """Give images the classes that rows name, unless folders sort them. Return if any is."""
        firsts: dict[str, Row] = {}
        rows = [row for row in rows if row.class_name and row.image in self.classes]
        has_good_rows = any(self._is_good(row.class_name or "") for row in rows)
        for row in rows:
            first = firsts.setdefault(row.image, row)
            self._require_agreement(row, first.class_name, f"in {first.origin}", has_good_rows)
        in_folders = set(self.classes.values()) - {""}
        if not firsts or (len(in_folders) > 1 and not (has_good_rows or self._has_good_folder)):
            return False
        is_used = False
        for image, name in self.classes.items():
            own = firsts.get(image)
            if name and self._has_good_folder and folder_of(image) not in self._folders.doubts:
                if own and self._is_good(name):
                    self._require_agreement(own, name, "by its folder", has_good_rows)
            else:
                self.classes[image] = (own and own.class_name) or ""
                is_used = True
        return is_used

    def _require_agreement(self, row: Row, name: str | None, source: str, has_good: bool) -> None:
        """Report an image that is good in one place, and faulty in another."""
        both = row.class_name or "", name or ""
        is_faulty = has_good or any(map(names.is_faulty_name, both))
        if is_faulty and self._is_good(both[0]) != self._is_good(both[1]):
            message = (
                f"It says that {row.image} is {both[0]}, which is {name} {source}. {_ONE_CLASS}"
            )
            self._tree.error("conflicting-classes", row.origin, message)

    def _unify_spellings(self) -> None:
        """Give names that differ only in letter case their commonest spelling."""
        counts = Counter(self.classes.values())
        spellings: dict[str, str] = {}
        for name in sorted(counts, key=lambda name: (counts[name], name), reverse=True):
            spellings.setdefault(folded(name), name)
        kept = {*self._options.rename, *self._options.ignore}
        unified = {name: name if name in kept else spellings[folded(name)] for name in counts}
        self.classes = {image: unified[name] for image, name in self.classes.items()}

    def _row_splits(self) -> dict[str, str]:
        """Return each image's split, by the first row that gives one."""
        firsts: dict[str, Row] = {}
        differing: dict[str, Row] = {}
        for row in (row for row in self.rows if row.split):
            first = firsts.setdefault(row.image, row)
            if first.split != row.split:
                differing.setdefault(row.origin, first)
        for origin, first in differing.items():
            message = (
                f"It puts images such as {first.image} in another split than {first.origin}, which "
                "is followed. To follow this one, list the other under `exclude`."
            )
            self._tree.warn("unused-annotations", origin, message)
        splits = {image: row.split for image, row in firsts.items() if row.split}
        # A table such as test_results.csv may hold all that there is.
        labelled = (image for image, name in self.classes.items() if name)
        is_everything = len(set(splits.values())) == 1 and all(map(splits.__contains__, labelled))
        return {} if is_everything and self.has_class_rows else splits
