"""Tells what kind of dataset a folder holds, from the names of its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coach_pipeline.datasets.checks.problems import Problems
from coach_pipeline.datasets.formats.detect import find_format
from coach_pipeline.datasets.index.listing import list_files
from coach_pipeline.datasets.index.tree import Tree


@dataclass(frozen=True)
class Layout:
    kind: Literal["objects", "masks", "sequences", "unknown"]
    reason: str


def find_layout(folder: Path) -> Layout:
    tree = Tree(folder, list_files(folder), Problems())
    if found := find_format(tree):
        kind: Literal["objects", "masks"] = "masks" if found[0] == "masks" else "objects"
        return Layout(kind, f"the dataset has labelled {kind}")
    if not tree.images and tree.ending_in(".jsonl"):
        return Layout("sequences", "the dataset holds token sequences")
    return Layout("unknown", "the dataset has no labels")
