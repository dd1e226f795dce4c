"""The parts that wait while the log cannot be written."""

import json
import threading
import uuid
from collections import deque
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from coach_runtime.station.kept_images import Kind
from coach_runtime.station.log_database import Record
from coach_runtime.storage import write_text

_MAX_ROW_BYTES, _MAX_IMAGE_BYTES = 128 * 10**6, 128 * 10**6
_ROW_BYTES = 1500  # About what a row takes in memory, beside its result.


@dataclass(frozen=True)
class Entry:
    record: Record
    kind: Kind | None = None  # None if its image is not to be kept.
    image: bytes = b""
    suffix: str = ""

    @property
    def row_bytes(self) -> int:
        return _ROW_BYTES + len(self.record.part["result"] or "")


class WaitingRows:
    """A queue of bounded size, which any thread may add to."""

    def __init__(self) -> None:
        self._entries, self._lock = deque[Entry](), threading.Lock()
        self._row_bytes = self._image_bytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, entry: Entry) -> bool:
        """Return whether there was room for its row. Images are the first to be left out."""
        with self._lock:
            if self._row_bytes + entry.row_bytes > _MAX_ROW_BYTES:
                return False
            room = _MAX_IMAGE_BYTES if entry.kind == "nok" else _MAX_IMAGE_BYTES // 2
            if self._image_bytes + len(entry.image) > room:
                entry = replace(entry, kind=None, image=b"")
            self._entries.append(entry)
            self._row_bytes += entry.row_bytes
            self._image_bytes += len(entry.image)
            return True

    def first(self) -> Entry:
        return self._entries[0]

    def remove_first(self) -> None:
        with self._lock:
            entry = self._entries.popleft()
            self._row_bytes -= entry.row_bytes
            self._image_bytes -= len(entry.image)

    def save(self, folder: Path) -> Path:
        """Leave the rows in a file, for the next server that starts."""
        path = folder / f"waiting-{uuid.uuid4().hex}.json"
        write_text(path, json.dumps([asdict(entry.record) for entry in self._entries]))
        return path

    def restore(self, folder: Path) -> None:
        """Take over the rows that stopped servers have left."""
        for path in sorted(folder.glob("waiting-*.json")):
            try:
                records = [Record(**fields) for fields in json.loads(path.read_bytes())]
                path.unlink()
            except FileNotFoundError:
                continue  # Another server was first.
            for record in records:
                self.add(Entry(record))
