"""Decodes and hashes each image, once for as long as its file is not written again."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from coach_pipeline.contract.events import Event, Progress
from coach_pipeline.datasets.checks.duplicates import perceptual_hash
from coach_pipeline.datasets.index import cache
from coach_pipeline.datasets.index.listing import Stamp
from coach_pipeline.datasets.index.tree import Tree, read_plain_file
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import glance
from coach_runtime.models.devices import usable_cores
from coach_runtime.stored import Stored

MAX_MEGABYTES = 1500
_BATCH, _LARGE_BYTES = 256, 10**7


class ImageFacts(NamedTuple):
    stamp: Stamp
    sha256: str
    width: int  # Upright.
    height: int
    look: str  # The perceptual hash.
    has_more_pages: bool
    peak: int | None  # A deep image's brightest value.
    declared_bits: int


class _Remembered(Stored):
    rules: str
    images: dict[str, ImageFacts]


def inspect_images(
    tree: Tree, files: Sequence[str], report: Callable[[Event], None]
) -> dict[str, ImageFacts]:
    """Return the facts of the images that can be read, and report the others."""
    path = cache.folder_for(tree.root) / "images.json"
    kept = _Remembered.read_or_none(path)
    known = kept.images if kept and kept.rules == cache.rules_version() else {}
    found = {f: known[f] for f in files if f in known and known[f].stamp == tree.stamps[f]}
    new = [file for file in dict.fromkeys(files) if file not in found]
    if not new:
        return found
    one_large_at_a_time = threading.Lock()

    def inspect(file: str) -> ImageFacts | tuple[str, str]:
        with one_large_at_a_time if tree.stamps[file][0] > _LARGE_BYTES else nullcontext():
            path = tree.root / file
            return inspect_image(path, tree.stamps[file], file, str(path))

    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        for start in range(0, len(new), _BATCH):
            report(Progress(task="Reading the images", done=start, total=len(new)))
            batch = new[start : start + _BATCH]
            for file, result in zip(batch, pool.map(inspect, batch), strict=True):
                if isinstance(result, ImageFacts):
                    found[file] = result
                else:
                    tree.error(result[0], file, result[1])
    if cache.are_trustworthy(tree.stamps[file] for file in new):
        cache.save(_Remembered.model_construct(rules=cache.rules_version(), images=found), path)
    return found


def inspect_image(
    path: Path, stamp: Stamp, stored_as: str, shown_as: str
) -> ImageFacts | tuple[str, str]:
    """Return an image's facts, or a problem's code and message. `stored_as` must be UTF-8."""
    if stamp[0] > MAX_MEGABYTES * 10**6:
        return "too-large", f"It is over the limit of {MAX_MEGABYTES} MB. Cut it up."
    try:
        stored_as.encode()
        content = read_plain_file(path)
        size, small = glance(content, shown_as)
    except UnicodeError:
        return "missing-image", "Its name is not UTF-8 text. Rename it."
    except OSError as error:
        return "missing-image", f"It cannot be opened ({error.strerror}). Restore it."
    except InputError as error:
        return "corrupt-image", str(error)
    look = perceptual_hash(small.image)
    sha256 = hashlib.sha256(content).hexdigest()
    return ImageFacts(stamp, sha256, *size, look, small.has_more_pages, small.peak, small.depth)
