"""Formats that coach knows by sight, and does not read."""

import re

from coach_pipeline.datasets.index.tree import Tree, spread

_SNIFFED, _SIZE = 10, 1 << 16
_NUMBER = rb"-?[\d.]+"
# Each with its files' suffix, and what they start with or hold.
_FORMATS = {
    "DOTA's oriented boxes (YOLOv5 OBB)": (".txt", rb"(?m)^(%s +){8}[^\d\s.+-]" % _NUMBER),
    "KITTI": (".txt", rb"(?m)^[A-Za-z]\S*( %s){14}" % _NUMBER),
    "Label Studio's own JSON": (".json", rb'"from_name"|"(rectangle|polygon)labels"'),
    "Create ML's JSON": (".json", rb'"coordinates"'),
    "VGG Image Annotator's JSON": (".json", rb'"shape_attributes"'),
    "Supervisely's JSON": (".json", rb'"classTitle"'),
    "Datumaro's JSON": (".json", rb'"dm_format_version"|(?s:"categories".*"items")'),
    "a CSV table of boxes": (".csv", rb"(?i)x_?min|bbox|\.(jpe?g|png),\d+,\d+,\d+,\d+,"),
    "TFRecord": (".tfrecord", rb""),
}


def find_unread(tree: Tree) -> tuple[str, str] | None:
    """A file, and the message that names its format."""
    for name, (suffix, sign) in _FORMATS.items():
        files = [file for file in tree.ending_in(suffix) if file not in tree.opened]
        for file in spread(files, _SNIFFED):
            if re.search(sign, tree.start_of(file, _SIZE)):
                return file, f"This is {name}, which coach does not read. Export it as COCO."
    return None
