"""Accounts for the files that are no images and that no reader took."""

import re
from collections.abc import Callable, Iterator, Sequence

from coach_pipeline.datasets.formats.parts import Part, entries_of, labelled_files
from coach_pipeline.datasets.index import names, words
from coach_pipeline.datasets.index.listing import is_other_picture
from coach_pipeline.datasets.index.tree import (
    Tree,
    folded,
    folder_of,
    group_by,
    label_stem,
    name_of,
    spread,
    stem_of,
    suffix_of,
)
from coach_runtime.clutter import is_clutter_file
from coach_runtime.images.decoding import IMAGE_SUFFIXES, UNREAD_SUFFIXES

_OBJECTS = re.compile(r'(?m)([\s,][-\d.,e]+){4}|<object|"(shapes|bbox|points|objects|regions)"')
_LABEL_WORD = re.compile(f"{words.MASK}|class(es|ification)?|category|verdict|result|flags|choices")
_NAME = re.compile(r"""[^\s"',;:<>/\\|[\]]+""")
_NOTES = re.compile(
    r"(read_?me|licen[sc]e|copying|copyright|citation|credits|changelog|notes?)([-_. ].*)?"
    r"|.*\.(md|rst|pdf|docx?|url|lnk)|sample_submission\.csv"
)
_SETTINGS = re.compile(r"coach(\.ya?ml|[-_ ].*\.ya?ml)(\.txt)?")
_TEXT = (".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".lst", ".list")
_TEXT_TABLES = (".csv", ".tsv", ".tab")
_OTHER_TABLES = (".xlsx", ".xls", ".xlsm", ".ods", ".numbers", ".parquet", ".feather")
_ARRAYS = (".npy", ".npz", ".mat", ".h5", ".hdf5", ".pkl", ".pt", ".nii", ".hobj")
_SAMPLES = 20
_MAX_SNIFFED = 200
_EXCLUDE = "If it holds no labels, list it under `exclude`."


def files_of_objects(tree: Tree) -> list[str]:
    """Return the unread files that are named after images, where some look like boxes."""
    groups = group_by(_sidecars(tree), folder_of).values()
    return [file for files in groups if _any_holds(tree, files, _OBJECTS.search) for file in files]


def check_unread_objects(tree: Tree, parts: Sequence[Part]) -> None:
    """Name the unread files of boxes: an error if their images then have no labels."""
    groups = group_by(files_of_objects(tree), folder_of)
    labelled = labelled_files(parts) if groups else set()
    used = {stem_of(entry.file) for entry in entries_of(parts) if entry.file not in labelled}
    for folder, files in groups.items():
        lost = [file for file in files if label_stem(file) in used]
        is_taught_wrong = len(lost) > len(files) / 2
        effect = (
            "their images count as having no objects" if is_taught_wrong else "they are not used"
        )
        (tree.error if is_taught_wrong else tree.warn)(
            "unused-annotations",
            folder,
            f"{len(files):,} file(s) here look like labels, such as "
            f"{name_of((lost or files)[0])!r}, but lie elsewhere or are in another format than the "
            f"rest, so {effect}. Put them with the other labels, in that format, "
            "or remove them.",
        )
        tree.opened.update(files)


def refuse_unread_labels(tree: Tree, effect: str) -> bool:
    """Report each kind of unread file that may hold labels. Return whether there is one."""
    found = list(_label_files(tree))
    for files, fix in found:
        others = f", nor are {len(files) - 1:,} like it" if files[1:] else ""
        message = f"This may hold labels, but is not read{others}, so {effect}. {fix} {_EXCLUDE}"
        tree.error("unread-labels", files[0], message)
        tree.opened.update(files)
    return bool(found)


def check_other_files(tree: Tree, names_all: bool) -> None:
    """Name unread pictures and settings, and with `names_all`, all else but notes and clutter."""
    rest = []
    for file in _unread(tree):
        suffix = suffix_of(file)
        if _SETTINGS.fullmatch(folded(name_of(file))) and "coach.yaml" not in tree.stamps:
            message = (
                "These settings are not read. Rename it coach.yaml, in the dataset's top folder."
            )
            tree.error("unread-settings", file, message)
        elif suffix in UNREAD_SUFFIXES:
            fix = f"{suffix[1:].upper()} is not read, so it is left out. Convert it to PNG or JPEG."
            tree.warn("unread-images", file, fix)
        elif is_other_picture(tree.root / file):
            fix = "It is a picture, but is left out for its name. Give it its format's suffix."
            tree.warn("unread-images", file, fix)
        elif names_all:
            rest.append(file)
    for files in group_by(rest, suffix_of).values():
        message = f"{len(files):,} file(s) such as this are not read. To hide this, see `exclude`."
        tree.warn("unread-files", files[0], message)


def _unread(tree: Tree) -> list[str]:
    files = (file for file in tree.others() if file not in tree.opened and file != "coach.yaml")
    return [file for file in files if name_of(file) and not _is_clutter(file)]


def _is_clutter(file: str) -> bool:
    name = name_of(file)
    is_a_list = "imagesets/" in folded(file)  # Pascal VOC has many beside those of the splits.
    return is_a_list or is_clutter_file(name) or bool(_NOTES.fullmatch(folded(name)))


def _sidecars(tree: Tree, suffixes: Sequence[str] = (".txt", ".xml", ".json")) -> list[str]:
    files = [file for file in tree.ending_in(*suffixes) if file not in tree.opened]
    stems = set(map(stem_of, tree.images)) if files else set()
    return [file for file in files if label_stem(file) in stems]


def _label_files(tree: Tree) -> Iterator[tuple[list[str], str]]:
    """Yield groups of unread files that may hold labels, each with how to have them read."""
    sidecars = set(_sidecars(tree, (*_TEXT, *_ARRAYS)))
    groups = group_by(_unread(tree), lambda file: (suffix_of(file), file in sidecars))
    for (suffix, is_sidecar), files in groups.items():
        if suffix in _TEXT_TABLES:
            yield files, "A table needs a column of file names, and one headed `label`."
        elif suffix in _OTHER_TABLES:
            yield files, "Save the table as CSV."
        elif suffix in _ARRAYS and (is_sidecar or any(map(_has_label_word, files))):
            yield files, "Save masks as PNG, and classes as a CSV table."
        elif suffix in _TEXT:
            fix = "Give classes as folders or a CSV table. For boxes, use `--model compact`."
            if is_sidecar and _any_holds(tree, files, _may_be_labels):
                yield files, fix
            elif not is_sidecar and (lists := _lists_of_images(tree, files)):
                yield lists, fix


def _lists_of_images(tree: Tree, files: list[str]) -> list[str]:
    """Return those that are named as labels are, or that mention an image."""
    stems = {stem for stem in map(stem_of, tree.images) if not stem.isdecimal()}

    def is_a_list(file: str) -> bool:
        mentioned = _NAME.findall(folded(tree.start_of(file, 1 << 20)))
        is_named = _has_label_word(file) or names.has_faulty_word(stem_of(file))
        has_images = any(suffix_of(name) in IMAGE_SUFFIXES for name in mentioned)
        return is_named or has_images or not stems.isdisjoint(mentioned)

    return list(filter(is_a_list, files[:_MAX_SNIFFED]))


def _may_be_labels(text: str) -> bool:
    """Tell a label file from a camera's notes on a frame."""
    is_one_word = len(text.split()) == 1 and not re.search("[=:<]", text)
    has_verdict = _has_label_word(text) or any(map(names.is_faulty_name, words.words_of(text)))
    return bool(is_one_word or has_verdict or _OBJECTS.search(text))


def _has_label_word(text: str) -> bool:
    return any(map(_LABEL_WORD.fullmatch, words.words_of(text)))


def _any_holds(tree: Tree, files: list[str], is_wanted: Callable[[str], object]) -> bool:
    """Look at a few of the files, and at the largest, since most may be empty."""
    sample = [*spread(files, _SAMPLES), max(files, key=tree.stamps.__getitem__)]
    return any(is_wanted(tree.start_of(file)) for file in sample)
