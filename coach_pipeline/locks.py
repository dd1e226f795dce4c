"""File locks. Each dies with its holder, however that dies, so none is ever left behind."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


def try_lock(lock: IO[str], kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_held(path: Path) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError), path.open() as lock:
        return not try_lock(lock, fcntl.LOCK_SH)
    return False


@contextmanager
def holding(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Wait for the lock, and hold it within the block."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as lock:
        fcntl.flock(lock, kind)
        yield


@contextmanager
def holding_if_free(path: Path) -> Iterator[bool]:
    """Take the lock if it is free, and yield whether it was. This works on a full disk."""
    if not path.exists():
        yield True
        return
    with path.open("r+") as lock:
        yield try_lock(lock)
