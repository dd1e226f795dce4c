"""Every file in a folder, with a stamp that moves whenever the file is written."""

import hashlib
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from coach_runtime.clutter import is_clutter_folder
from coach_runtime.errors import InputError
from coach_runtime.images.decoding import IMAGE_SUFFIXES, UNREAD_SUFFIXES
from coach_runtime.locations import home_folder
from coach_runtime.models.folder import log

Stamp = tuple[int, int, int]  # Size, mtime and ctime. A copy can set mtime back, but not ctime.

UNREADABLE: Stamp = (-1, 0, 0)
MAX_FILES = 3_000_000  # A link to the root of a disk must not be followed for ever.
UNLABELLED_FOLDERS = ("unlabeled", "unlabelled")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ts", ".wmv")
_NO_PICTURES = {".txt", ".xml", ".json", ".jsonl", ".yaml", ".yml", ".csv", *VIDEO_SUFFIXES}
_SIGNATURE = re.compile(
    rb"(?s)\xff\xd8\xff|\x89PNG|II\*\0|MM\0\*|GIF8[79]a|"
    rb"BM....\0\0\0\0|RIFF....WEBP|....ftyp(hei|avi|mif)"
)


def stamp_of(file: Path | os.DirEntry[str]) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return UNREADABLE
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def signature(stamps: dict[str, Stamp]) -> str:
    """Return a hash that changes at any write, or touch."""
    return hashlib.sha256(ascii(sorted(stamps.items())).encode()).hexdigest()


def list_files(root: Path, skipped: Collection[str] = UNLABELLED_FOLDERS) -> dict[str, Stamp]:
    """List files by their paths below `root`, through links. An unreadable folder is `NAME/`."""
    stamps: dict[str, Stamp] = {}
    home, folders = os.path.realpath(home_folder()), 0  # A home can lie within its own dataset.
    pending: list[tuple[str, str, tuple[str, ...]]] = [(str(root), "", ())]
    while pending and max(len(stamps), folders) <= MAX_FILES:
        folder, prefix, above = pending.pop()
        real = os.path.realpath(folder)
        if real in above or (above and real == home):
            continue
        folders += 1
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        stamps[prefix + entry.name] = stamp_of(entry)
                    elif not (is_clutter_folder(entry.name) or entry.name.lower() in skipped):
                        pending.append((entry.path, f"{prefix}{entry.name}/", (*above, real)))
        except OSError:
            stamps[prefix or "/"] = UNREADABLE
    stamps.update((prefix, UNREADABLE) for _, prefix, _ in pending)  # Never dropped in silence.
    return stamps


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Return files as given, and the images in folders, as a dataset's are found.

    A folder that cannot be listed is among them, so that it is reported as unreadable.
    """
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(path)
            continue
        if len(names := list_files(path, skipped=())) > MAX_FILES:
            raise InputError(f"{path} has over {MAX_FILES:,} files. Give its folders one by one.")
        inside = sorted(path / name.removeprefix("/") for name in names if is_input(path, name))
        if videos := sorted(name for name in names if Path(name).suffix.lower() in VIDEO_SUFFIXES):
            log.warning(
                "%d video(s) in %s are left out, such as %s. Name those that you want read.",
                *(len(videos), path, videos[0]),
            )
        if not inside:
            raise InputError(f"There are no images in {path}. Give image files or their folder.")
        found += inside
    return list(dict.fromkeys(found))


def is_input(root: Path, name: str) -> bool:
    """Tell whether a listed name is a picture, even one that is not read, or a closed folder."""
    path = root / name
    if name.endswith("/") or path.name[0] == ".":
        return name.endswith("/")
    return path.suffix.lower() in IMAGE_SUFFIXES or is_other_picture(path)


def is_other_picture(path: Path) -> bool:
    """Tell whether it is a picture in a format that is not read, or with a name that hides it."""
    suffix = path.suffix.lower()
    if suffix in UNREAD_SUFFIXES or suffix in _NO_PICTURES:
        return suffix in UNREAD_SUFFIXES
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return bool(_SIGNATURE.match(file.read(16)))
    return False
