"""Stores large weights once, however many runs and versions hold them: each name is a hard link.

That is safe because coach replaces a file and never writes into one. Sharing is only ever a saving,
so where it cannot be done, nothing is said.
"""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from coach_pipeline.home.layout import Home
from coach_runtime import files
from coach_runtime.errors import ModelError
from coach_runtime.models.manifest import MAY_BE_LINKED, Manifest
from coach_runtime.storage import atomically, file_sha256

_MIN_BYTES = 10**6


def share_weights(home: Home, name: str) -> None:
    """Share the weights of all the dataset's runs and versions.

    The onnx package refuses a data file that has hard links. So the two models that people open
    with other tools keep a copy each: the current version, and the last run.
    """
    registry = home.registry(name)
    runs = [run.folder for run in home.all_runs(name)]
    own = {registry.current.resolve()}
    with suppress(ModelError):
        own |= {folder for folder in runs if folder.name == home.latest(name)}
    for folder in (*runs, *(registry.path(number).resolve() for number in registry.numbers())):
        with suppress(ModelError):
            manifest = Manifest.read(folder)
            if manifest.fields.get(MAY_BE_LINKED):
                hashes = dict(manifest.hashes)
                if folder in own:
                    hashes.pop(files.ONNX_DATA, None)
                    _unshare(folder / files.ONNX_DATA)
                share(folder, hashes, home.weights)
    forget_unused(home.weights)


def share(folder: Path, hashes: Mapping[str, str], index: Path) -> None:
    """Link each large file to its twin in `index`, which keeps one under each hash."""
    for name, sha256 in hashes.items():
        path = folder / name
        twin = index / Path(sha256).name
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


def forget_unused(index: Path) -> None:
    for path in index.glob("*"):
        with suppress(OSError):
            if path.stat().st_nlink == 1:
                path.unlink()


def _unshare(path: Path) -> None:
    with suppress(OSError):
        if path.stat().st_nlink > 1:
            with atomically(path) as partial:
                shutil.copy(path, partial)
