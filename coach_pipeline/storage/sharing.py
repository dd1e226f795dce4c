"""Stores a large file once, however many folders hold it: each name is a hard link.

That is safe because coach replaces a file and never writes into one. Sharing is only ever a saving,
so where it cannot be done, nothing is said.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from coach_pipeline.contract.atomic import atomically
from coach_pipeline.contract.hashes import file_sha256

_MIN_BYTES = 10**6


def share(folder: Path, hashes: Mapping[str, str], index: Path) -> None:
    """`index` has a link to each such file under its hash. Losing it costs only space."""
    for name, sha256 in hashes.items():
        path, twin = folder / name, index / Path(sha256).name
        with suppress(OSError):
            if path.stat().st_size < _MIN_BYTES or (twin.exists() and twin.samefile(path)):
                continue
            index.mkdir(parents=True, exist_ok=True)
            is_whole = twin.exists() and file_sha256(twin) == sha256
            source, target = (twin, path) if is_whole else (path, twin)
            if is_whole or file_sha256(path) == sha256:
                with atomically(target, is_durable=False) as partial:
                    os.link(source, partial)
                    partial.chmod(0o444)


def unshare(path: Path) -> None:
    with suppress(OSError):
        if path.stat().st_nlink > 1:
            with atomically(path) as partial:
                shutil.copy(path, partial)


def forget_unused(index: Path) -> None:
    for path in index.glob("*"):
        with suppress(OSError):
            if path.stat().st_nlink == 1:
                path.unlink()
