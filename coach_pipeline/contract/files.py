"""Atomic writes, hashes and versioned JSON files."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from coach_pipeline.contract.errors import ModelError

PARTIAL_SUFFIX = ".partial"


def partial_path(path: Path) -> Path:
    """A hidden, unique name beside `path` for work in progress."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds."""
    partial = partial_path(path)
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def altered_files(folder: Path, hashes: dict[str, str]) -> list[str]:
    """The names whose files are missing or do not have their hash."""
    return [
        name
        for name, sha256 in hashes.items()
        if not (folder / name).is_file() or file_sha256(folder / name) != sha256
    ]


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Stored(BaseModel):
    """A JSON file that outlives the process. A subclass raises its version to change format."""

    format_version: int = 1

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = path.read_bytes()
            version = Stored.model_validate_json(content).format_version
            known = cls.model_fields["format_version"].default
            if version > known:
                raise ModelError(
                    f"{path} has format version {version}, and this coach reads up to {known}. "
                    "Upgrade coach."
                )
            return cls.model_validate_json(content)
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from error
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the file"
            raise ModelError(
                f"{path} is damaged ({where}: {first['msg']}). Restore it or train again."
            ) from error
