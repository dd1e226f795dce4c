"""Stores a large file once, however many folders hold it: each name is a hard link.

That is safe because coach replaces a file and never writes into one.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from coach_pipeline.contract.atomic import partial_path
from coach_pipeline.contract.hashes import file_sha256

MIN_BYTES = 10**6


def link_or_copy(source: Path, target: Path) -> None:
    if source.stat().st_size >= MIN_BYTES:
        with suppress(OSError):  # Another disk, or one without links.
            os.link(source.resolve(), target)
            return
    shutil.copyfile(source, target)


def share(folder: Path, hashes: dict[str, str], index: Path) -> None:
    """`index` has a link to each such file under its hash. Losing it costs only space."""
    for name, sha256 in hashes.items():
        path, twin = folder / name, index / sha256
        with suppress(OSError):
            if path.stat().st_size < MIN_BYTES or (twin.exists() and twin.samefile(path)):
                continue
            index.mkdir(parents=True, exist_ok=True)
            is_whole = twin.exists() and file_sha256(twin) == sha256
            source, target = (twin, path) if is_whole else (path, twin)
            os.link(source, partial := partial_path(target))
            partial.replace(target)
    forget_unused(index)


def forget_unused(index: Path) -> None:
    for path in index.glob("*"):
        with suppress(OSError):
            if path.stat().st_nlink == 1:
                path.unlink()
