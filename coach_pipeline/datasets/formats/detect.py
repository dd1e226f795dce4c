"""Tells the format from the files, and reads it."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby

from coach_pipeline.datasets.formats import coco, cvat, labelme, masks, table, voc, yolo
from coach_pipeline.datasets.formats.image_labels import ImageLabels
from coach_pipeline.datasets.formats.parts import Entry, Part, entries_of, labelled_files
from coach_pipeline.datasets.formats.unread import refuse_unread_labels
from coach_pipeline.datasets.index.names import is_good_name, is_in_good_folder, split_of_folder
from coach_pipeline.datasets.index.tree import (
    Tree,
    folder_of,
    label_stem,
    name_of,
    spread,
    stem_of,
    without_suffix,
    without_suffixes,
)
from coach_pipeline.datasets.options import DatasetOptions

LAYOUTS = (
    "coach reads COCO's JSON, YOLO with its data.yaml, Pascal VOC's XML, labelme's JSON, CVAT's "
    "XML, masks, class folders and CSV tables."
)
_OTHER_TASKS = (
    "To label the photos, run `coach sort` on their folder. If they are all good parts, name the "
    "model, with `--model anomaly`; if their folders are classes, with `--model classifier`."
)
_ONE_FOR_EACH_IMAGE = {"voc": (".xml", voc), "labelme": (".json", labelme)}
_NUMBER = r"-?[\d.]+"
# Each with its files' suffix, and what they start with or hold.
_UNREAD_FORMATS = {
    "DOTA's oriented boxes (YOLOv5 OBB)": (".txt", rf"(?m)^({_NUMBER} +){{8}}[^\d\s.+-]"),
    "KITTI": (".txt", rf"(?m)^[A-Za-z]\S*( {_NUMBER}){{14}}"),
    "Label Studio's own JSON": (".json", r'"from_name"|"(rectangle|polygon)labels"'),
    "Create ML's JSON": (".json", r'"coordinates"'),
    "VGG Image Annotator's JSON": (".json", r'"shape_attributes"'),
    "Supervisely's JSON": (".json", r'"classTitle"'),
    "Datumaro's JSON": (".json", r'"dm_format_version"|(?s:"categories".*"items")'),
    "a CSV table of boxes": (".csv", table.BOX_COLUMNS),
    "TFRecord": (".tfrecord", r""),
}


def find_format(tree: Tree) -> tuple[str, Callable[[], list[Part]]] | None:
    """Return the name of the first format of objects that it has, and the call that reads it."""
    if files := coco.find_files(tree, by_name=True):
        return "coco", partial(coco.read, tree, files)
    if labelme.has_only_flags(tree) or cvat.has_only_tags(tree):
        return None
    names = yolo.find_files(tree)
    each = {name: one for name, one in _ONE_FOR_EACH_IMAGE.items() if one[1].is_here(tree)}
    others = len(tree.ending_in(*(suffix for suffix, _ in each.values())))
    tasks = cvat.find_files(tree)
    # Labelling tools leave a list of classes beside their own files too.
    if names and (not (each or tasks) or len(tree.ending_in(".txt")) > others / 2 + 4):
        return "yolo", partial(yolo.read, tree, names)
    for name, (_, module) in each.items():
        return name, partial(module.read, tree)
    if tasks:
        return "cvat", partial(cvat.read, tree, tasks)
    if files := coco.find_files(tree, by_name=False):
        return "coco", partial(coco.read, tree, files)
    return None


def read_parts(tree: Tree, options: DatasetOptions) -> tuple[str | None, list[Part]]:
    """Return the format's name and the labels, or report why there are none."""
    name, read = find_format(tree) or (None, list[Part])
    parts = read()
    labels = None if name else ImageLabels(tree, options)
    if labels and labels.has_regions:
        name = "masks" if labels.masks_of else labels.format
        parts = masks.read(tree, labels)
    if name and not tree.problems.errors:
        name = "+".join([name, *_add_other_formats(tree, name, parts)])
    _add_good_parts(tree, parts)
    has_objects = any(entry.labels for entry in entries_of(parts))
    if not has_objects and _report_unread_format(tree):
        return name, parts
    if name or not labels:
        return name, parts
    files = [file for file in tree.ending_in(".json") if file not in tree.opened]
    if tree.images and 1 <= len(files) <= 3:
        return "coco", coco.read(tree, files)  # To say what is wrong with them.
    _report_no_objects(tree, labels)
    return None, []


def _report_no_objects(tree: Tree, labels: ImageLabels) -> None:
    """Name what may have been meant as labels, or else say that there are none."""
    if labels.has_class_rows:
        message = (
            "It gives classes of whole images, and no objects. With two or more, use `--model "
            "classifier`, and with good parts alone, `--model anomaly`."
        )
        tree.error("no-objects", labels.rows[0].origin, message)
    masks.report_orphans(tree, labels, tree.error)
    for folder in sorted(labels.masks.doubtful):
        message = "It is named as masks are, but holds photos. Give each class one colour on black."
        tree.error("bad-mask", folder, message)
    refuse_unread_labels(tree, "no image has any")
    if not tree.problems.errors:
        tree.error("no-annotations", "", f"There are no labels here. {LAYOUTS} {_OTHER_TASKS}")


def _report_unread_format(tree: Tree) -> bool:
    """Name a format that coach knows by sight. Return whether there is one."""
    for name, (suffix, sign) in _UNREAD_FORMATS.items():
        files = [file for file in tree.ending_in(suffix) if file not in tree.opened]
        for file in spread(files, 10):
            if re.search(sign, tree.start_of(file, 1 << 16)):
                message = f"This is {name}, which coach does not read. Export it as COCO."
                tree.error("unread-format", file, message)
                return True
    return False


def _add_other_formats(tree: Tree, first: str, parts: list[Part]) -> list[str]:
    """Read the labels of images that the first format leaves out. Return those formats' names."""
    names = []
    for name, (suffix, module) in _ONE_FOR_EACH_IMAGE.items():
        unread = set(tree.ending_in(suffix)) - tree.opened
        if name == first or not unread:
            continue
        rest = _unlabelled(tree, parts)
        stems = set(map(stem_of, rest))
        twins = set(map(without_suffix, {*tree.images} - {*rest}))
        named = (file for file in unread if label_stem(file) in stems)
        files = sorted(file for file in named if without_suffixes(file) not in twins)
        own = tree.only([*rest, *files])
        if module.is_here(own):
            _merge(parts, module.read(own))
            message = f"Files such as this are read as {name}, beside the {first} labels."
            tree.warn("two-formats", files[0], message)
            names.append(name)
    if rest := [image for image in _unlabelled(tree, parts) if not is_in_good_folder(image)]:
        _refuse_unread_labels(tree, first, rest)
    return names


def _unlabelled(tree: Tree, parts: list[Part]) -> list[str]:
    covered = labelled_files(parts)
    return [image for image in tree.images if image not in covered and image not in tree.opened]


def _merge(parts: list[Part], added: list[Part]) -> None:
    taken = {entry.file for entry in entries_of(added)}
    for part in parts:
        part.entries = [entry for entry in part.entries if entry.file not in taken]
    if any(part.split == "train" for part in parts):
        added = [replace(part, split=part.split or "train") for part in added]
    parts += added


def _refuse_unread_labels(tree: Tree, first: str, images: list[str]) -> None:
    """Report a second format that names any of the images which the first leaves out."""
    rest = tree.only(tree.stamps.keys() - tree.opened)
    files = [*cvat.find_files(rest), *(coco.find_files(rest, False) if first != "coco" else ())]
    names = [name_of(image) for image in spread(images, 20)]
    texts = ((file, tree.start_of(file, 1 << 26)) for file in files)
    files = [file for file, text in texts if any(name in text for name in names)]
    text_stems = set(map(label_stem, rest.ending_in(".txt")))
    if first != "yolo" and not text_stems.isdisjoint(map(stem_of, images)):
        files += yolo.find_files(rest)
    if files:
        message = (
            f"The dataset has two formats. The {first} labels are read, and leave out "
            f"{len(images):,} image(s), such as {name_of(images[0])!r}. These labels are not read. "
            "Convert one format to the other."
        )
        tree.error("two-formats", files[0], message)


def _add_good_parts(tree: Tree, parts: list[Part]) -> None:
    """Add the images in a folder such as good/, which need no labels to have no objects."""
    used = {folder_of(entry.file) for entry in entries_of(parts)}
    taken = {name for folder in used for name in folder.split("/")}
    by_split = {part.split or "train": part for part in parts}
    for folder, images in groupby(tree.images, folder_of):
        is_new = any(is_good_name(name) and name not in taken for name in folder.split("/"))
        part = by_split.get(split_of_folder(folder) or "train")
        good = [image for image in images if image not in tree.opened] if is_new else []
        if part and good and is_in_good_folder(good[0]):
            part.entries += [Entry(image, image, image, image) for image in good]
