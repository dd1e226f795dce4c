"""Files: writing them whole or not at all, reading them, and hashing them."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from coach_runtime.errors import DamagedFile, ModelError, NewerFormat

PARTIAL_SUFFIX = ".partial"
_IS_WINDOWS = os.name == "nt"


@contextmanager
def atomically(path: Path, is_durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    The block may make a file or a folder there. Durability costs a wait for each file.
    """
    partial = partial_path(path)
    try:
        yield partial
        if is_durable:
            for written in (*partial.rglob("*"), partial):
                flush(written)
        partial.replace(path)
    finally:
        remove(partial)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent, default=str) + "\n")


def partial_path(path: Path) -> Path:
    """Return a hidden, unique name beside `path`, for work in progress."""
    return path.with_name(f".{path.name}.{os.getpid()}-{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, would outlast a power cut."""
    # Windows opens no folder, and flushes only a file that is open for writing.
    if _IS_WINDOWS and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if _IS_WINDOWS else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_versioned(path: Path, known: int) -> dict[str, Any]:
    """Read a JSON object. Raise NewerFormat if its `format_version` is over the `known` one."""
    content = read_json(path)
    version = content.get("format_version", 1) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise DamagedFile(path, "it is not an object with a format_version")
    if version > known:
        raise NewerFormat(path, version, known)
    return dict(content)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise DamagedFile(path, f"{error!s:.200}") from error


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Restore it.") from error


def altered_files(folder: Path, hashes: dict[str, str]) -> list[str]:
    """Return the names whose files are missing or do not have their hash."""
    return [
        name
        for name, sha256 in hashes.items()
        if not (folder / name).is_file() or file_sha256(folder / name) != sha256
    ]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
