"""Versioned JSON files."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from coach_runtime.errors import RESTORE, DamagedFile, ModelError, NewerFormat
from coach_runtime.storage import read_bytes, write_text


class Stored(BaseModel):
    """A JSON file that outlives the process. A subclass raises its version to change format."""

    format_version: int = 1

    def write(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")

    @classmethod
    def read(cls, path: Path, fix: str = RESTORE) -> Self:
        content = read_bytes(path)
        known = cls.model_fields["format_version"].default
        try:
            version = Stored.model_validate_json(content).format_version
            if version > known:
                raise NewerFormat(path, version, known)
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"])) or "the file"
            raise DamagedFile(path, f"{where}: {first['msg']}", fix) from error

    @classmethod
    def read_or_none(cls, path: Path) -> Self | None:
        """Read a file that can be made again. Return None if it is missing or unusable."""
        try:
            return cls.read(path)
        except ModelError:
            return None
