"""The images that are kept beside the log, and which of them make room at its cap."""

import math
import re
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

# `ok` is the lasting sample of ok images, and `recent` is all the others.
Kind = Literal["recent", "ok", "error", "nok"]

_OK_SHARE, _ERROR_SHARE = 0.2, 0.05  # Of the cap. The rest is for nok.
_BLOCK = 4096  # The least that a file takes of a disk.
_NAME = re.compile(r"(\d{1,18})-(ok|nok|error)\.\w+")
_LIST = "INSERT OR IGNORE INTO kept_images VALUES (?, ?, ?, ?)"


@dataclass(frozen=True)
class KeptImages:
    folder: Path
    max_bytes: int

    def add(
        self, database: sqlite3.Connection, part: int, kind: Kind, image: bytes, suffix: str
    ) -> None:
        """Keep a part's image, and remove others until all fit under the cap."""
        size = _size_on_disk(len(image))
        if size > self.max_bytes:
            return
        verdict = "ok" if kind == "recent" else kind
        path = self.folder / f"{part}-{verdict}{suffix}"
        # It is listed before it is written, so that a killed server leaves none outside the cap.
        with database:
            database.execute(_LIST, (part, path.name, kind, size))
            removed = self._make_room(database)
        if part in removed:
            return
        self.folder.mkdir(exist_ok=True)
        try:
            path.write_bytes(image)
        except OSError:
            path.unlink(missing_ok=True)
            raise

    def adopt(self, database: sqlite3.Connection) -> None:
        """List the images that a deleted log left, so that they count and keep their ids."""
        for path in self.folder.glob("*"):
            match = _NAME.fullmatch(path.name)
            if match:
                size = _size_on_disk(path.stat().st_size)
                database.execute(_LIST, (int(match[1]), path.name, match[2], size))

    def _make_room(self, database: sqlite3.Connection) -> set[int]:
        """Remove the oldest of whichever kind is over its share. Return their parts."""
        removed = set[int]()
        while kind := self._kind_to_remove(database):
            query = "SELECT part, name FROM kept_images WHERE kind = ? ORDER BY part LIMIT 1"
            part, name = database.execute(query, [kind]).fetchone()
            (self.folder / Path(name).name).unlink(missing_ok=True)
            database.execute("DELETE FROM kept_images WHERE part = ?", [part])
            removed.add(part)
        return removed

    def _kind_to_remove(self, database: sqlite3.Connection) -> Kind | None:
        used = dict(database.execute("SELECT kind, bytes FROM kept_bytes"))
        if sum(used.values()) <= self.max_bytes:
            return None
        if used["recent"] + used["ok"] > _OK_SHARE * self.max_bytes:
            return "recent" if used["recent"] >= used["ok"] else "ok"
        return "error" if used["error"] > _ERROR_SHARE * self.max_bytes else "nok"


def _size_on_disk(size: int) -> int:
    return math.ceil(size / _BLOCK) * _BLOCK
