"""Lists the images below a watched folder, through its links."""

import os
import stat
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from coach_runtime.images.decoding import IMAGE_SUFFIXES, UNREAD_SUFFIXES

_SUFFIXES = tuple(IMAGE_SUFFIXES | UNREAD_SUFFIXES)


class Stamp(NamedTuple):
    """One version of a file. A writer can set the first two as it likes, but not the others."""

    modified_ns: int
    size: int
    inode: int
    changed_ns: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


class Listing(NamedTuple):
    files: dict[str, Stamp]
    errors: list[OSError]


def is_image_name(name: str) -> bool:
    return not name.startswith(".") and name.lower().endswith(_SUFFIXES)


def read_stamp(path: str) -> Stamp | None:
    """The file's stamp, or None if there is no ordinary file there."""
    try:
        own = os.lstat(path)
        status = Path(path).stat() if stat.S_ISLNK(own.st_mode) else own
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    changed_ns = max(own.st_ctime_ns, status.st_ctime_ns)
    return Stamp(status.st_mtime_ns, status.st_size, status.st_ino, changed_ns)


def scan_folder(top: Path, log_folder: Path, on_folder: Callable[[str], None]) -> Listing:
    """List the images below `top`. `on_folder` is called before each folder is read.

    A folder is read once, however many links lead to it. A link that leads above `top`, or to the
    images that the log keeps, is not followed.
    """
    listing, folders = Listing({}, []), deque([str(top)])
    barred = (*top.parents, log_folder / "images", log_folder / "marked")
    seen = {_identity(folder) for folder in barred}
    while folders:
        folder = folders.popleft()
        identity = _identity(folder)
        if identity and identity in seen and folder != str(top):
            continue
        seen.add(identity)
        on_folder(folder)
        try:
            _read_folder(folder, listing.files, folders)
        except OSError as error:
            has_vanished = isinstance(error, FileNotFoundError) and folder != str(top)
            if not has_vanished:
                listing.errors.append(error)
    return listing


def _read_folder(folder: str, files: dict[str, Stamp], folders: deque[str]) -> None:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                folders.appendleft(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry.path):  # noqa: PTH112 (it never raises)
                folders.append(entry.path)  # Last, so that a folder goes by its own name.
            elif is_image_name(entry.name) and (stamp := read_stamp(entry.path)):
                files[entry.path] = stamp


def _identity(folder: str | Path) -> tuple[int, int] | None:
    try:
        status = Path(folder).stat()
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if status.st_ino else None  # Some shares have no inodes.
