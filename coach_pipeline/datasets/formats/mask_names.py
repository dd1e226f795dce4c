"""The lists that name a mask's values: CVAT's and CamVid's colours, or classes in their order."""

import re

from coach_pipeline.datasets.formats.mask_pixels import COLOUR, WHITE
from coach_pipeline.datasets.index.tree import Tree
from coach_pipeline.datasets.index.words import letters

FILE_NAMES = ("labelmap.txt", "label_colors.txt", "class_names.txt", "classes.txt")
_CVAT_LINE = re.compile(r"(?P<name>[^:]+):\s*(?P<rgb>\d+\s*,\s*\d+\s*,\s*\d+)\s*(:.*)?")
_CAMVID_LINE = re.compile(r"(?P<rgb>\d+\s+\d+\s+\d+)\s+(?P<name>.+)")


def read_names(tree: Tree) -> dict[int, str]:
    """Return the class of each value. A class has both its number and its colour."""
    files = [file for name in FILE_NAMES for file in tree.by_name.get(name, ())]
    lines = tree.read_lines(files[0], 1) if files else []
    listed = [_parse(line) for line in lines if line[:1] not in "#" and line != "__ignore__"]
    first = 0 if listed and is_background(listed[0][0]) else 1
    names = {number: name for number, (name, _) in enumerate(listed, first)}
    for number, (name, rgb) in enumerate(listed, first):
        red, green, blue = rgb or _voc_colour(number)
        names[red if red == green == blue else COLOUR | red << 16 | green << 8 | blue] = name
    if len(listed) == 2 - first:  # One class, which masks of black and white have too.
        names.setdefault(WHITE, listed[-1][0])
    return names


def is_background(name: str) -> bool:
    return letters(name) == "background"


def _parse(line: str) -> tuple[str, list[int]]:
    """Return the name, and any colour."""
    match = _CVAT_LINE.fullmatch(line) or _CAMVID_LINE.fullmatch(line)
    if not match:
        return line, []
    channels = re.findall(r"\d+", match["rgb"])
    return match["name"].strip(), [min(int(channel[:4]), 255) for channel in channels]


def _voc_colour(number: int) -> list[int]:
    """Return the colour in Pascal VOC's palette, which deals the bits out to the channels."""
    return [
        sum((number >> (3 * place + channel) & 1) << (7 - place) for place in range(3))
        for channel in range(3)
    ]
