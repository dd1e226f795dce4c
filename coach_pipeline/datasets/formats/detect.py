"""Tells the format from the files, and reads it."""

from coach_pipeline.datasets.formats import coco, voc, yolo
from coach_pipeline.datasets.formats.parts import Part
from coach_pipeline.datasets.index.tree import Tree

LAYOUTS = "coach reads COCO's JSON, YOLO with its data.yaml, and Pascal VOC's XML."


def read_parts(tree: Tree) -> tuple[str | None, list[Part]]:
    """Where a dataset has several formats, the first of these."""
    if files := coco.find_files(tree, by_name=True):
        return "coco", coco.read(tree, files)
    names = yolo.find_file(tree)
    is_voc = voc.is_here(tree)
    # labelImg leaves classes.txt beside VOC's files too.
    if names and (not is_voc or len(tree.ending_in(".txt")) > len(tree.ending_in(".xml")) / 2 + 4):
        return "yolo", yolo.read(tree, names)
    if is_voc:
        return "voc", voc.read(tree)
    if files := coco.find_files(tree, by_name=False):
        return "coco", coco.read(tree, files)
    if tree.images and len(files := tree.ending_in(".json")) in (1, 2, 3):
        return "coco", coco.read(tree, files)  # To say what is wrong with them.
    tree.error("no-annotations", "", f"There are no labels here. {LAYOUTS}")
    return None, []
