"""Every file in a folder, with a stamp that moves whenever the file is written."""

import hashlib
import os
from pathlib import Path

from coach_pipeline.storage.locations import home_folder

Stamp = tuple[int, int, int]  # Size, mtime and ctime. A copy can set mtime back, but not ctime.

UNREADABLE: Stamp = (-1, 0, 0)
MAX_FILES = 3_000_000  # A link to the root of a disk must not be followed for ever.
UNLABELLED_FOLDERS = ("unlabeled", "unlabelled")
_SKIPPED_FOLDERS = ("__macosx", "@eadir", *UNLABELLED_FOLDERS)


def stamp_of(file: Path | os.DirEntry[str]) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return UNREADABLE
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def signature(stamps: dict[str, Stamp]) -> str:
    """Changes at any write, or touch."""
    return hashlib.sha256(ascii(sorted(stamps.items())).encode()).hexdigest()


def list_files(root: Path) -> dict[str, Stamp]:
    """By path below `root`, through links. A folder that cannot be read is listed as `NAME/`."""
    stamps: dict[str, Stamp] = {}
    home, folders = os.path.realpath(home_folder()), 0  # A home can lie within its own dataset.
    pending: list[tuple[str, str, tuple[str, ...]]] = [(str(root), "", ())]
    while pending and len(stamps) + folders <= MAX_FILES:
        folder, prefix, above = pending.pop()
        if (real := os.path.realpath(folder)) in above or (above and real == home):
            continue
        folders += 1
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        stamps[prefix + entry.name] = stamp_of(entry)
                    elif entry.name[0] != "." and entry.name.lower() not in _SKIPPED_FOLDERS:
                        pending.append((entry.path, f"{prefix}{entry.name}/", (*above, real)))
        except OSError:
            stamps[prefix or "/"] = UNREADABLE
    return stamps
