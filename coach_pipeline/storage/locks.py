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
def holding(path: Path) -> Iterator[None]:
    """Wait for the lock."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
