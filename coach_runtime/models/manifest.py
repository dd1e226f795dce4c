"""`model.json`: all that is needed, beside the files that it lists, to run a model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any, Self, TypeVar

from coach_runtime import files
from coach_runtime.errors import DamagedFile, ModelError, NewerFormat
from coach_runtime.storage import json_sha256, read_versioned, write_json

# Version 1 had neither tiling nor precisions, 2 no rules, frame limits or bit depth, and 3 no
# frame ranges, goals or checksum.
FORMAT_VERSION = 4
_CHECKSUM = "checksum"
_FIRST_WITH_CHECKSUM = 4
# A field. Without it a subgraph may hold weights, which ONNX Runtime refuses to read by a link.
MAY_BE_LINKED = "may_be_linked"
_COMMON = {"recipe": str, "hashes": dict, "parity": dict, "lineage": dict}
T = TypeVar("T")


@dataclass(frozen=True)
class Manifest:
    recipe: str
    hashes: dict[str, str]
    parity: dict[str, float]
    lineage: dict[str, Any]
    fields: dict[str, Any]  # The recipe's and the task's own. In the file, they lie beside these.
    was_edited: bool = field(default=False, compare=False)  # Since coach wrote the file.

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / files.MANIFEST
        if not path.is_file():
            is_run = (folder / files.JOB).exists()
            state = "its training or export did not finish" if is_run else "it is not a model"
            raise ModelError(
                f"{folder} has no {path.name}: {state}. Give the folder of a finished run."
            )
        fields = read_versioned(path, FORMAT_VERSION)
        for name, kind in _COMMON.items():
            if not isinstance(fields.get(name), kind):
                raise DamagedFile(path, f"{name} is missing, or not a {kind.__name__}")
        if not fields["hashes"] or not all(map(_is_inside, fields["hashes"])):
            raise DamagedFile(path, "hashes must name the model's own files")
        manifest = cls.of(fields)
        version = fields.get("format_version", 1)
        has_checksum = _CHECKSUM in fields or version >= _FIRST_WITH_CHECKSUM
        was_edited = has_checksum and fields.get(_CHECKSUM) != manifest.identity
        return replace(manifest, was_edited=was_edited)

    @classmethod
    def read_or_none(cls, folder: Path) -> Self | None:
        """Return None if the folder has none, or one that is damaged or was edited."""
        try:
            manifest = cls.read(folder)
        except NewerFormat:
            raise
        except ModelError:
            return None
        return None if manifest.was_edited else manifest

    @classmethod
    def of(cls, content: dict[str, Any]) -> Self:
        fields = {k: v for k, v in content.items() if k not in ("format_version", _CHECKSUM)}
        return cls(**{name: fields.pop(name) for name in _COMMON}, fields=fields)

    def write(self, folder: Path) -> None:
        write_json(folder / files.MANIFEST, self.as_dict(), indent=1)

    def as_dict(self) -> dict[str, Any]:
        common = {name: getattr(self, name) for name in _COMMON}
        return {"format_version": FORMAT_VERSION, _CHECKSUM: self.identity, **common, **self.fields}

    def with_fields(self, **fields: Any) -> Self:
        return replace(self, fields=self.fields | fields)

    def parse(self, folder: Path, parser: Callable[[dict[str, Any]], T]) -> T:
        """Return the fields in a typed form. Raise DamagedFile if `parser` fails on them."""
        try:
            return parser(self.fields)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else f"{error!s:.200}"
            raise DamagedFile(folder / files.MANIFEST, cause) from error

    @property
    def runtime_hashes(self) -> dict[str, str]:
        """The hashes of the files that the model runs from."""
        return {name: sha256 for name, sha256 in self.hashes.items() if name != files.BASE_LICENCE}

    @property
    def identity(self) -> str:
        """Equal for two models that give the same answers, thresholds included."""
        return json_sha256([self.runtime_hashes, self.fields])

    @property
    def weights_sha256(self) -> str:
        """Equal for two models that differ only in thresholds or precision."""
        return json_sha256([self.hashes.get(name) for name in (files.ONNX, files.ONNX_DATA)])


def _is_inside(name: str) -> bool:
    path = PurePath(name)  # On Windows, `/x` and `C:x` lie outside without being absolute.
    return name.isprintable() and not path.anchor and ".." not in path.parts
