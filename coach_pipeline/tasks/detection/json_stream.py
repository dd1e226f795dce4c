"""Writes predictions as they come, so that memory does not grow with the number of images."""

import json
from collections.abc import Iterable
from typing import TextIO


def write_json_list(file: TextIO, items: Iterable[object]) -> int:
    """Returns how many items there were."""
    count = 0
    file.write("[")
    for count, item in enumerate(items, start=1):
        file.write(f"{',' if count > 1 else ''}\n{json.dumps(item)}")
    file.write("\n]")
    return count
