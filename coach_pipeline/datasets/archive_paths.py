"""Names an unpacked file by its zip file and its path in there, which is where a fix goes."""

from pathlib import Path

_origins: dict[str, str] = {}  # Of the folders that this process has unpacked or found unpacked.


def remember_origin(folder: Path, origin: Path) -> None:
    _origins[str(folder)] = str(origin)


def with_archive_paths(message: str) -> str:
    for folder, origin in list(_origins.items()):
        message = message.replace(folder, origin)
    return message
