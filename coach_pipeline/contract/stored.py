"""Versioned JSON files."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from coach_pipeline.contract.atomic import write_text
from coach_pipeline.contract.errors import ModelError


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
