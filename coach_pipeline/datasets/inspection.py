"""Decodes and hashes each image, once for as long as its file is not written again."""

import base64
import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import NamedTuple

from coach_pipeline.contract.errors import InputError
from coach_pipeline.contract.events import Event, Progress
from coach_pipeline.contract.files import Stored
from coach_pipeline.contract.images import glance
from coach_pipeline.datasets import cache
from coach_pipeline.datasets.listing import Stamp
from coach_pipeline.datasets.similarity import look_of
from coach_pipeline.datasets.tree import Tree, read_plain_file
from coach_pipeline.machine import usable_cores

MOST_MEGABYTES = 1500
_BATCH, _LARGE_BYTES = 256, 10**7


class Facts(NamedTuple):
    stamp: Stamp
    sha256: str
    width: int  # Upright.
    height: int
    encoded_look: str

    @property
    def look(self) -> bytes:
        return base64.b64decode(self.encoded_look)


class _Remembered(Stored):
    rules: str
    images: dict[str, Facts]


def inspect_images(
    tree: Tree, files: Sequence[str], report: Callable[[Event], None]
) -> dict[str, Facts]:
    """Those that can be read. The others are reported."""
    path = cache.folder_for(tree.root) / "images.json"
    kept = cache.load(_Remembered, path)
    known = kept.images if kept and kept.rules == cache.rules_version() else {}
    found = {f: known[f] for f in files if f in known and known[f].stamp == tree.stamps[f]}
    if not (new := [file for file in dict.fromkeys(files) if file not in found]):
        return found
    one_large_at_a_time = threading.Lock()

    def inspect(file: str) -> Facts | tuple[str, str]:
        with one_large_at_a_time if tree.stamps[file][0] > _LARGE_BYTES else nullcontext():
            return _inspect(tree, file)

    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for start in range(0, len(new), _BATCH):
            report(Progress(task="Reading the images", done=start, total=len(new)))
            batch = new[start : start + _BATCH]
            for file, result in zip(batch, pool.map(inspect, batch), strict=True):
                if isinstance(result, Facts):
                    found[file] = result
                else:
                    tree.error(result[0], file, result[1])
    if cache.are_trustworthy(tree.stamps[file] for file in new):
        cache.save(_Remembered.model_construct(rules=cache.rules_version(), images=found), path)
    return found


def _inspect(tree: Tree, file: str) -> Facts | tuple[str, str]:
    path, stamp = tree.root / file, tree.stamps[file]
    if stamp[0] > MOST_MEGABYTES * 10**6:
        return "too-large", f"It is over the limit of {MOST_MEGABYTES} MB. Cut it up."
    try:
        file.encode()
        content = read_plain_file(path)
        size, small = glance(content, str(path))
    except UnicodeError:
        return "missing-image", "Its name is not UTF-8 text. Rename it."
    except OSError as error:
        return "missing-image", f"It cannot be opened ({error.strerror}). Restore it."
    except InputError as error:
        return "corrupt-image", str(error)
    look = base64.b64encode(look_of(small)).decode()
    return Facts(stamp, hashlib.sha256(content).hexdigest(), *size, look)
