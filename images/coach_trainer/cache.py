"""Arrays on disk, found by a hash of their origin. Any number of runs may share the folder."""

import json
import math
import mmap
import os
import shutil
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coach_pipeline.contract.events import Warned
from coach_runtime.storage import partial_path
from coach_trainer.job import Session

SPARE_DISK_BYTES = 5 * 10**9  # Left for checkpoints and the export.
# NumPy's own header is read with `ast`, which fails in threads (CPython's bug 106905).
_HEADER_BYTES = 128
_CHECKSUM_BYTES = 4
_RECOUNTS = 20  # While the folder fills, since other runs write to it too.
_CLOCK_SLACK_SECONDS = 2  # File systems round times, and their clocks differ from ours.


class ArrayStore:
    """Each file is a JSON header, the values and a checksum. The least recently used go first."""

    def __init__(self, folder: Path, max_bytes: int, warn: Callable[[str], None]) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._warn = warn
        self._opened = time.time() - _CLOCK_SLACK_SECONDS
        self._allowance = 0  # Bytes that may be written before the folder is counted again.
        self._counting = threading.Lock()
        self.is_full = not max_bytes

    def keep(self, key: str) -> bool:
        """Mark an entry as in use. False if there is none."""
        try:
            os.utime(self._path(key))
        except OSError:
            return self._path(key).exists()
        return True

    def get(self, key: str) -> NDArray[Any] | None:
        """Map an entry into memory. Return None if it was never stored, or is damaged."""
        try:
            with self._path(key).open("rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (OSError, ValueError):
            return None
        if _checksum(key, memoryview(mapped)[:-_CHECKSUM_BYTES]) != mapped[-_CHECKSUM_BYTES:]:
            return None
        dtype, shape = json.loads(mapped[:_HEADER_BYTES])
        return np.frombuffer(mapped, dtype, math.prod(shape), _HEADER_BYTES).reshape(shape)

    def put(self, key: str, array: NDArray[Any]) -> None:
        """Store an entry if that is possible. What is not stored is computed again."""
        path = self._path(key)
        if self.is_full and not path.exists():
            return
        partial = partial_path(path)
        header = json.dumps([array.dtype.str, array.shape]).ljust(_HEADER_BYTES)
        content = header.encode() + array.tobytes()
        content += _checksum(key, content)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() or self._make_room(len(content)):
                partial.write_bytes(content)  # No fsync: the checksum finds a tear.
                partial.replace(path)
        except OSError as error:
            self._give_up(f"The feature cache cannot be written ({error.strerror})")
            with suppress(OSError):
                partial.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key[2:32]}.bin"

    def _make_room(self, size: int) -> bool:
        with self._counting:
            if size > self._allowance:
                self._recount(max(self._max_bytes // _RECOUNTS, size), size)
            self._allowance -= size
            return self._allowance >= 0

    def _recount(self, wanted: int, needed: int) -> None:
        """Evict old entries. This run's stay, or each epoch would evict what the next one needs."""
        entries = []
        for path in self._folder.glob("*/*"):
            with suppress(OSError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        under_cap = self._max_bytes - sum(size for _, size, _ in entries)
        on_disk = shutil.disk_usage(self._folder).free - SPARE_DISK_BYTES
        room = min(under_cap, on_disk)
        for used_at, size, path in sorted(entries):
            if room >= wanted or used_at >= self._opened:
                break
            path.unlink(missing_ok=True)
            room += size
        self._allowance = min(room, wanted)
        if room < needed:
            is_capped = under_cap < on_disk
            self._give_up("cache_gb is reached" if is_capped else "The disk is nearly full")

    def _give_up(self, reason: str) -> None:
        if not self.is_full:
            self.is_full = True
            self._warn(f"{reason}, so further features are computed at each epoch.")


def open_store(session: Session) -> ArrayStore:
    return ArrayStore(
        session.cache / "features",
        int(session.job.cache_gb * 1e9),
        lambda message: session.emit(Warned(message=message)),
    )


def _checksum(key: str, content: bytes | memoryview) -> bytes:
    # The key counts too, so that a file under another's name is not believed.
    return zlib.crc32(content, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)
