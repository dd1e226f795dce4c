"""JSON files, without pydantic, which an exported model runs without."""

import json
from pathlib import Path
from typing import Any

from coach_pipeline.contract.atomic import write_text
from coach_pipeline.contract.errors import DamagedFile, ModelError, NewerFormat


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Restore it.") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise DamagedFile(path, f"{error!s:.200}") from error


def read_versioned(path: Path, known: int) -> dict[str, Any]:
    """An object whose `format_version` is no higher than the `known` one."""
    content = read_json(path)
    version = content.get("format_version", 1) if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise DamagedFile(path, "it is not an object with a format_version")
    if version > known:
        raise NewerFormat(path, version, known)
    return dict(content)


def write_json(path: Path, value: object, indent: int | None = None) -> None:
    write_text(path, json.dumps(value, indent=indent, default=str) + "\n")
