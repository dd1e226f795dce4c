"""YOLO: a text file of boxes or polygons for each image, and data.yaml or a list of names."""

import posixpath
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from coach_pipeline.datasets.formats import parts
from coach_pipeline.datasets.formats.locate import Locator
from coach_pipeline.datasets.formats.parts import Box, Category, Entry, Label, Part
from coach_pipeline.datasets.index.names import SPLIT_NAMES, split_of_file, split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    label_stem,
    name_of,
    stem_of,
    suffix_of,
    without_suffix,
    without_suffixes,
)
from coach_pipeline.datasets.text import class_name, decode_text
from coach_runtime.yaml_text import parse_yaml

Splits = dict[str | None, list[str]]  # The images of each.
Line = Sequence[float]  # The numbers after the class.

MAX_NAMES_MEGABYTES, MAX_LABEL_MEGABYTES = 1, 50
_USUAL_YAML = ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
_USUAL_LISTS = ("classes.txt", "obj.names", "_darknet.labels", "classes.names")
_NOT_LABELS = re.compile(r"classes|readme.*|licen[sc]e.*|notes?|labels|labelmap")
_MAX_FAULTS = 3  # In one file.
_NEARLY_ALL = 0.9
_MAX_SHARE = 1.5  # A coordinate may lie a little outside its image.
_KEYPOINT_SLACK = 0.02


def find_files(tree: Tree) -> list[str]:
    """Return the outermost file that names the classes, or each one's of exports side by side."""
    yamls = [file for file in tree.ending_in(".yaml", ".yml") if name_of(file) != "coach.yaml"]
    usual = [file for file in yamls if name_of(file).lower() in _USUAL_YAML]
    usual = usual or [file for file in yamls[:50] if _has_names(tree, file)]
    if usual:
        depth = min(file.count("/") for file in usual)
        return sorted({folder_of(f): f for f in usual[::-1] if f.count("/") == depth}.values())
    darknet = [file for file in tree.ending_in(".data")[:50] if _darknet_names(tree, file)]
    lists = _name_lists(tree)
    if lists and not darknet and not _has_label_files(tree):  # It may name folders or masks.
        return []
    return sorted(darknet or lists, key=lambda file: file.count("/"))[:1]


def read(tree: Tree, files: Sequence[str]) -> list[Part]:
    if len(files) == 1:
        return _read_export(tree, files[0])
    found = []
    for file in files:
        own = tree.only(other for other in tree.stamps if other.startswith(f"{folder_of(file)}/"))
        found += _read_export(own, file)
    return found


def _read_export(tree: Tree, file: str) -> list[Part]:
    data: Any = {}
    if suffix_of(file) in (".yaml", ".yml"):
        text = tree.read(file, MAX_NAMES_MEGABYTES, decode_text)
        if text is None:
            return []
        try:
            data = parse_yaml(text)
            names = data.get("names") if isinstance(data, dict) else None
            listing = _file_named(tree, names) if isinstance(names, str) else None
            categories = None if listing else _categories(names)
        except ValueError as error:
            _report_not_yolo(tree, file, error)
            return []
        classes = _ClassLists(tree, listing or file, categories)
    elif suffix_of(file) == ".data":  # Its lists of images may not have been exported.
        tree.opened.add(file)
        named = _darknet_settings(tree, file).items()
        data = {key: path for key, path in named if folded(name_of(path)) in tree.by_name}
        classes = _ClassLists(tree, _darknet_names(tree, file) or file)
    else:
        classes = _ClassLists(tree, file)
    if tree.problems.errors:
        return []
    label_of = _find_label_files(tree)
    found = []
    for split, images in _find_splits(tree, file, data, label_of).items():
        entries = [Entry("", name_of(one), one, label_of.get(one, one)) for one in images]
        parts.name_by_stem(entries)
        found.append(Part(split, file, classes.categories, entries, is_normalised=True))
    _read_labels(tree, parts.entries_of(found), classes, "kpt_shape" in data)
    _report_orphans(tree, parts.entries_of(found), label_of)
    return found


def _has_label_files(tree: Tree) -> bool:
    stems = set(map(stem_of, tree.images))
    named = (label_stem(file) for file in tree.ending_in(".txt"))
    return any(stem in stems or not (stems or _NOT_LABELS.fullmatch(stem)) for stem in named)


def _has_names(tree: Tree, file: str) -> bool:
    limit = MAX_NAMES_MEGABYTES * 10**6
    is_small = tree.stamps[file][0] <= limit
    return is_small and bool(re.search(r"(^|\W)names\W*:", tree.start_of(file, limit)))


def _darknet_settings(tree: Tree, file: str) -> dict[str, str]:
    pairs = (line.partition("=") for line in tree.start_of(file).splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _darknet_names(tree: Tree, file: str) -> str | None:
    return _file_named(tree, _darknet_settings(tree, file).get("names", ""))


def _file_named(tree: Tree, path: str) -> str | None:
    """Return the file at the end of a path that was written on another machine."""
    name = name_of(path.replace("\\", "/"))
    return min(tree.by_name.get(folded(name), ()), key=len, default=None)


def _name_lists(tree: Tree) -> list[str]:
    """Return the lists of class names, the training split's first."""
    files = [file for name in _USUAL_LISTS for file in tree.by_name.get(name, ())]
    files = files or tree.ending_in(".names")
    return sorted(files, key=lambda file: split_of_folder(folder_of(file)) not in ("train", None))


def _categories(names: Any) -> list[Category]:
    if not (names and isinstance(names, list | dict)):
        raise ValueError("it does not name the classes. Add them, as in `names: [scratch, dent]`.")
    try:
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        found = {int(id_): class_name(name) for id_, name in numbered}
    except (ValueError, TypeError) as error:
        raise ValueError(f"in `names`, {error}. Give each class's number a name.") from None
    if len(found) != len(names):
        raise ValueError("in `names`, a number is given twice. Give each class its own.")
    return [Category(id_, name) for id_, name in sorted(found.items())]


def _report_not_yolo(tree: Tree, file: str, error: ValueError) -> None:
    tree.error("not-yolo", file, str(error)[0].upper() + str(error)[1:])


class _ClassLists:
    """labelImg writes a list in each folder, in its own order. Classes keep the first's numbers."""

    def __init__(self, tree: Tree, first: str, in_yaml: list[Category] | None = None) -> None:
        self._tree = tree
        self.categories = in_yaml or self._read(first)
        self._first: dict[Any, int] = {c.id: index for index, c in enumerate(self.categories)}
        self._by_folder = {folder_of(first): self._first}
        for file in _name_lists(tree):
            tree.opened.add(file)
            if in_yaml:
                self._require_agreement(file, first)
            elif folder_of(file) not in self._by_folder:
                self._by_folder[folder_of(file)] = {c.id: self._index(c) for c in self._read(file)}

    def indices_for(self, file: str) -> dict[Any, int]:
        """Return where in `categories` each class number is, by the nearest list above a file."""
        folder = folder_of(file)
        while folder and folder not in self._by_folder:
            folder = folder_of(folder)
        return self._by_folder.get(folder, self._first)

    def _read(self, file: str) -> list[Category]:
        text = self._tree.read(file, MAX_NAMES_MEGABYTES, decode_text)
        try:
            return [] if text is None else _categories(text.rstrip().splitlines())
        except ValueError as error:
            _report_not_yolo(self._tree, file, error)
            return []

    def _index(self, category: Category) -> int:
        names = [c.name for c in self.categories]
        if category.name in names:
            return names.index(category.name)
        ids = {c.id for c in self.categories}
        self.categories.append(Category(next(n for n in count() if n not in ids), category.name))
        return len(names)

    def _require_agreement(self, file: str, yaml: str) -> None:
        """Refuse the same names in another order. Other names can be translations."""
        ids = {category.name: category.id for category in self.categories}
        lines = self._tree.start_of(file, 1 << 16).splitlines()
        for id_, name in enumerate(map(str.strip, lines)):
            if ids.get(name, id_) != id_:
                message = (
                    f"It gives {name!r} the number {id_}, and {yaml} gives it {ids[name]}. Remove "
                    "the one that the labels were not made with."
                )
                self._tree.error("conflicting-classes", file, message)
                return


def _find_splits(tree: Tree, file: str, data: dict[Any, Any], label_of: dict[str, str]) -> Splits:
    """Divide the images as data.yaml says, or else by Darknet's lists, or else by folder."""
    in_folders: Splits = defaultdict(list)
    labelled = set(map(folder_of, label_of))
    for image in tree.images:
        split = split_of_folder(folder_of(image))
        if folder_of(image) in labelled or split in ("train", "valid"):
            in_folders[split].append(image)
    splits = _named_splits(tree, file, data)
    if not (splits or tree.problems.errors):
        splits = _listed_splits(tree, label_of) or in_folders
    taken = {image for images in splits.values() for image in images}
    for split, images in in_folders.items():  # One that data.yaml does not name.
        is_labelled = any(image in label_of for image in images)
        if split and split not in splits and is_labelled and taken.isdisjoint(images):
            splits[split] = images
    return splits


def _named_splits(tree: Tree, file: str, data: dict[Any, Any]) -> Splits:
    lowered = {str(key).lower(): value for key, value in data.items()}
    splits: Splits = {}
    for split, names in SPLIT_NAMES.items():
        given: Any = next((lowered[name] for name in names if lowered.get(name)), [])
        for place in given if isinstance(given, list) else [given]:
            if images := _images_at(tree, file, str(lowered.get("path") or ""), str(place), split):
                splits[split] = list(dict.fromkeys([*splits.get(split, ()), *images]))
                continue
            message = f"It puts {split} at {place!r:.200}, where the dataset has no images."
            # Roboflow names all three splits, whether or not they exist.
            if split == "train" or split in map(split_of_folder, set(map(folder_of, tree.images))):
                tree.error("missing-split", file, f"{message} Fix the path.")
            elif split == "valid":
                tree.warn("missing-split", file, f"{message} Remove the line, or add them.")
    if "valid" in splits and set(splits["valid"]) == set(splits.get("train", ())):
        tree.warn("missing-split", file, "Its val is the same as its train, so that is not used.")
        del splits["valid"]
    return splits


def _images_at(tree: Tree, file: str, base: str, place: str, split: str) -> list[str]:
    """Return the images at a path. Another machine's is tried with ever less of its start."""
    steps = posixpath.normpath(posixpath.join(base, place).replace("\\", "/")).split("/")
    for start in range(len(steps)):
        tail = "/".join(steps[start:])
        path = folded(posixpath.normpath(posixpath.join(folder_of(file), tail)))
        # Too little would take `valid/images` for another split's, or for every split's.
        if split_of_folder(place.replace("\\", "/")) and not split_of_folder(path):
            continue
        for listing in tree.by_name.get(name_of(path), ()):
            if folded(listing) == path and suffix_of(path) == ".txt":
                return _listed_images(tree, listing, split)
        prefix = "" if path == "." else f"{path}/"
        if images := [image for image in tree.images if folded(image).startswith(prefix)]:
            return images
    return []


def _listed_splits(tree: Tree, label_of: dict[str, str]) -> Splits:
    names = [f"{name}.txt" for names in SPLIT_NAMES.values() for name in names]
    splits: Splits = defaultdict(list)
    for listing in (file for name in names for file in tree.by_name.get(name, ())):
        split = split_of_file(listing)
        if split and listing not in label_of.values():
            splits[split] += _listed_images(tree, listing, split)
    return splits


def _listed_images(tree: Tree, listing: str, split: str) -> list[str]:
    locator = Locator(tree)
    lines = filter(None, tree.read_lines(listing, MAX_LABEL_MEGABYTES))
    return list(filter(None, (locator.find(line, listing, split) for line in lines)))


def _find_label_files(tree: Tree) -> dict[str, str]:
    """Return the text file of each image that has one."""
    texts = tree.ending_in(".txt")
    by_stem = {folded(without_suffixes(file)): file for file in texts}
    by_stem |= {folded(without_suffix(file)): file for file in texts}
    label_of = {}
    for image in tree.images:
        twin = f"{without_suffix(image)}.txt"
        if twin in tree.stamps or (twin := f"{image}.txt") in tree.stamps:
            label_of[image] = twin
        elif stem := next((stem for stem in _label_stems(image) if stem in by_stem), None):
            label_of[image] = by_stem[stem]
    return label_of


def _label_stems(image: str) -> Iterator[str]:
    """Yield paths with `labels` or `annotations` in place of `images`, then those beside it."""
    steps = folded(without_suffix(image)).split("/")
    for place in reversed(range(len(steps) - 1)):
        if "images" in steps[place]:
            for word in ("labels", "annotations"):
                renamed = steps[place].replace("jpegimages", "images").replace("images", word)
                yield "/".join([*steps[:place], renamed, *steps[place + 1 :]])
    yield "/".join(steps)
    yield "/".join([*steps[:-1], "labels", steps[-1]])


def _report_orphans(tree: Tree, entries: Sequence[Entry], label_of: dict[str, str]) -> None:
    folders = {folder_of(entry.origin) for entry in entries if entry.origin != entry.file}
    claimed = set(label_of.values())
    for file in tree.ending_in(".txt"):
        if file in claimed or file in tree.opened or folder_of(file) not in folders:
            continue
        if not (_NOT_LABELS.fullmatch(stem_of(file)) or split_of_folder(stem_of(file))):
            report = tree.error if tree.stamps[file][0] else tree.warn
            report("missing-image", file, "It labels no image. Restore that, or remove this.")
            tree.opened.add(file)


def _read_labels(
    tree: Tree, entries: Sequence[Entry], classes: _ClassLists, has_keypoints: bool
) -> None:
    faults = Counter[str]()

    def report(file: str, line: int, cause: ValueError) -> None:
        faults[file] += 1
        if faults[file] <= _MAX_FAULTS:
            tree.error("bad-line", file, f"Line {line}: {cause}. Fix or remove it.")

    # Each line's number, its class and its values.
    files: dict[str, list[tuple[int, int, Line]]]
    files = {entry.origin: [] for entry in entries if entry.origin != entry.file}
    for file, rows in files.items():
        indices = classes.indices_for(file)
        for number, line in enumerate(tree.read_lines(file, MAX_LABEL_MEGABYTES), start=1):
            if faults[file] >= _MAX_FAULTS or len(rows) > parts.MAX_OBJECTS:
                break
            if words := line.partition("#")[0].strip("\ufeff\x1a").split():
                try:
                    rows.append((number, *_parse_line(words, indices)))
                except ValueError as error:
                    report(file, number, error)
    try:
        columns = find_columns([[row[2] for row in rows] for rows in files.values()], has_keypoints)
    except Ambiguous as error:
        code, message = error.args
        tree.error(code, next(file for file in files if files[file]), message)
        return
    if str(columns) and not has_keypoints:
        first = next(file for file, rows in files.items() if any(len(row[2]) > 5 for row in rows))
        message = f"Lines such as these end with {columns}, which is left out."
        tree.warn("extra-columns", first, message)
    for entry in entries:
        for number, category, values in files.get(entry.origin, ()):
            try:
                box, polygon = columns.shape(values)
                entry.labels.append(Label(category, box, polygon and [polygon]))
            except ValueError as error:
                report(entry.origin, number, error)


def _parse_line(words: list[str], indices: dict[Any, int]) -> tuple[int, Line]:
    if len(words) in (9, 10) and words[8][0].isalpha():
        raise ValueError("this is DOTA's oriented box, which coach does not read")
    id_, *values = map(parts.number, words)
    if id_ not in indices:
        raise ValueError(f"the dataset names no class {words[0]:.40}")
    return indices[id_], array("d", values)


class Ambiguous(Exception):
    """Its arguments are a problem's code and message."""


@dataclass(frozen=True)
class Columns:
    """What follows a box or a polygon."""

    keypoints: bool = False
    track: bool = False
    confidence: bool = False  # After a polygon.

    def __str__(self) -> str:
        found = {
            "keypoints": self.keypoints,
            "a confidence": self.confidence,
            "a track id": self.track,
        }
        return " and ".join(name for name, is_there in found.items() if is_there)

    def shape(self, line: Line) -> tuple[Box | None, list[float] | None]:
        """Return a box or a polygon, or raise ValueError."""
        if len(line) > 5 and self.track:
            line = line[:-1]
        # A fifth number is a confidence, or a track's id.
        if len(line) in (4, 5) or (self.keypoints and len(line) > 4):
            x, y, width, height = line[:4]
            return (x - width / 2, y - height / 2, width, height), None
        if len(line) % 2 and self.confidence and 0 <= line[-1] <= 1:
            line = line[:-1]
        if len(line) >= 6 and len(line) % 2 == 0:
            return None, list(line)
        raise ValueError("this is neither `class x y width height` nor a class and a polygon")


def find_columns(files: Sequence[Sequence[Line]], has_keypoints: bool) -> Columns:
    """Tell what the numbers mean from all of a dataset's lines, or raise Ambiguous."""
    lines = [line for file in files for line in file if len(line) >= 4]
    if sum(max(line[:4]) > _MAX_SHARE for line in lines) > len(lines) / 2:
        raise Ambiguous(
            "boxes-look-like-pixels",
            "The numbers look like pixels or percentages. YOLO's are shares of the image's width "
            "and height, from 0 to 1, and start with the box's centre. Divide them.",
        )
    _refuse_corners([line for line in lines if len(line) in (4, 5)])
    fifths = [line[4] for line in lines if len(line) == 5]
    if not (has_keypoints or all(0 <= v <= 1 or (v > 0 and v.is_integer()) for v in fifths)):
        raise Ambiguous(
            "ambiguous-lines",
            "The number after each box is neither a confidence nor a track id, and may be the "
            "angle of an oriented box. Write such a box as its four corners.",
        )
    long = [line for line in lines if len(line) > 5]
    if has_keypoints or not long:
        return Columns(keypoints=has_keypoints)
    if _has_visibility(long):
        return Columns(keypoints=True)
    ends = [line[-1] for line in long]
    may_be_polygons = len(long) < len(lines) / 2 or any(len(line) > 6 for line in long)
    has_ids = any(end > _MAX_SHARE and end.is_integer() for end in ends)
    track = all(end.is_integer() for end in ends) and (has_ids or not may_be_polygons)
    long = [line[:-1] for line in long] if track else long
    long = [line for line in long if len(line) > 5]
    if not long:
        return Columns(track=track)
    _refuse_keypoints(long)
    # One odd line among even ones has lost a number.
    by_file = ([len(line) % 2 != track for line in file if len(line) > 5 + track] for file in files)
    odd = [each for each in by_file if any(each)]
    return Columns(track=track, confidence=all(map(all, odd)) and sum(map(len, odd)) > 1)


def _has_visibility(lines: Sequence[Line]) -> bool:
    """Tell whether each is a box, then the same number of x, y and a flag of 0, 1 or 2."""
    if len({len(line) for line in lines}) > 1 or (len(lines[0]) - 4) % 3:
        return False
    flags = {flag for line in lines for flag in line[6::3]}
    return flags <= {0, 1, 2} and (2 in flags or all(_holds_its_points(line, 3) for line in lines))


def _holds_its_points(line: Line, step: int) -> bool:
    """Tell whether it is a box in the image, then points that are inside it or at (0, 0)."""
    x, y, width, height = line[:4]
    reach = width / 2 + _KEYPOINT_SLACK, height / 2 + _KEYPOINT_SLACK
    points = [p for p in zip(line[4::step], line[5::step], strict=False) if any(p)]
    is_in_image = max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5 + _KEYPOINT_SLACK
    return is_in_image and all(abs(p - x) <= reach[0] and abs(q - y) <= reach[1] for p, q in points)


def _refuse_keypoints(lines: Sequence[Line]) -> None:
    length, count = Counter(map(len, lines)).most_common(1)[0]
    if count < len(lines):
        return
    for step in (step for step in (2, 3) if (length - 4) % step <= 1):
        # A small polygon's second corner, taken for a size, gives a box that holds all of it too.
        fits = [line for line in lines if _holds_its_points(line, step)]
        is_polygon = step == 2 and all(map(_is_compact, fits))
        if len(fits) >= _NEARLY_ALL * len(lines) and not is_polygon:
            raise Ambiguous(
                "ambiguous-lines",
                "The lines look like a box and its keypoints, but could be polygons. If they are "
                "poses, add `kpt_shape` to data.yaml, such as `kpt_shape: [17, 3]`.",
            )


def _is_compact(line: Line) -> bool:
    """Tell whether the second pair lies as near to the first as the others do, as in a polygon."""
    x, y, *rest = line[: len(line) // 2 * 2]
    distances = [abs(p - x) + abs(q - y) for p, q in zip(rest[::2], rest[1::2], strict=True)]
    return distances[0] <= 1.5 * max(distances[1:])


def _refuse_corners(boxes: Sequence[Line]) -> None:
    in_order = sum(x < width <= 1 and y < height <= 1 for x, y, width, height, *_ in boxes)
    outside = sum(
        x < 0.4 * w or x > 1 - 0.4 * w or y < 0.4 * h or y > 1 - 0.4 * h for x, y, w, h, *_ in boxes
    )
    if in_order >= _NEARLY_ALL * len(boxes) and outside >= max(len(boxes) / 10, 2):
        raise Ambiguous(
            "boxes-look-like-corners",
            "The boxes look like two corners. Write each as its centre, its width and its height.",
        )
