"""Reads a server's log, while the server may be writing it."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from coach_pipeline.contract.errors import DamagedFile
from coach_pipeline.serving.part_log import FILE_NAME, require_known_version, storable

Row = dict[str, Any]


@contextmanager
def _reading(folder: Path) -> Iterator[sqlite3.Connection]:
    path = (folder / FILE_NAME).absolute()
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as database:
            require_known_version(database, path)
            database.row_factory = sqlite3.Row
            yield database
    except (sqlite3.Error, ValueError) as error:
        raise DamagedFile(path, str(error), "Restore it, or move it away.") from error


def _rows(folder: Path, table: str, query: str, *values: object) -> list[Row]:
    """None where there is no log, or a server has not made that table yet."""
    if not (folder / FILE_NAME).is_file():
        return []
    with _reading(folder) as database:
        if not database.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall():
            return []
        return list(map(dict, database.execute(query, values)))


def find_parts(folder: Path, part_id: str, image_sha256: str | None) -> list[Row]:
    """With that id or that image, the oldest first. Each has its `model` and any kept `image`."""
    query = (
        "SELECT parts.*, facts, name FROM parts LEFT JOIN models ON model_sha256 = sha256 "
        "LEFT JOIN images ON part = id WHERE part_id = ? OR image_sha256 = ? ORDER BY id"
    )
    with _reading(folder) as database:
        parts = list(map(dict, database.execute(query, (storable(part_id), image_sha256))))
        for part in parts:
            image = folder / "images" / name if (name := part.pop("name")) else None
            part["image"] = image if image and image.exists() else None
            part["model"] = json.loads(part.pop("facts") or "{}")
            del part["file_stamp"]
    return parts


def count_parts(folder: Path) -> int:
    rows = _rows(folder, "parts", "SELECT IFNULL(MAX(id), 0) AS count FROM parts")
    return int(rows[0]["count"]) if rows else 0


def verdict_counts(folder: Path, last: int, each: int) -> list[Row]:
    """The `last` parts, in groups of `each`: `time`, `parts`, `nok` and `error`. Oldest first."""
    query = (
        "SELECT MAX(time) AS time, COUNT(*) AS parts, SUM(verdict = 'nok') AS nok, "
        "SUM(verdict = 'error') AS error FROM parts WHERE id > ?1 - ?2 AND id <= ?1 "
        "GROUP BY (?1 - id) / ?3 ORDER BY MAX(id)"
    )
    return _rows(folder, "parts", query, count_parts(folder), last, each)


def drift_windows(folder: Path, last: int) -> list[Row]:
    """The oldest first."""
    return _rows(folder, "drift", "SELECT * FROM drift ORDER BY id DESC LIMIT ?", last)[::-1]


def kept_images(folder: Path) -> list[Path]:
    """Of parts that could be judged, the newest first."""
    query = "SELECT name FROM images JOIN parts ON part = id WHERE verdict != 'error'"
    rows = _rows(folder, "images", f"{query} ORDER BY part DESC")
    return [path for row in rows if (path := folder / "images" / Path(row["name"]).name).exists()]
