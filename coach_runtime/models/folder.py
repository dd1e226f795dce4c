"""A model's folder, checked to be whole, and which of its graphs runs."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from coach_runtime import files
from coach_runtime.errors import ModelError
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import altered_files, read_versioned

log = logging.getLogger("coach")


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    manifest: Manifest
    is_edited: bool = False  # It is then no version of the registry, whatever its files say.

    @classmethod
    def open(cls, model_dir: str | os.PathLike[str], allow_edited: bool = False) -> Self:
        path = Path(model_dir).resolve()  # Once, since `current` may move on at any time.
        manifest = Manifest.read(path)
        optional = {files.PROFILE}  # Without it, `infer` works but no part passes.
        if files.ONNX in manifest.hashes:  # Without a faster graph, it runs in fp32 and says so.
            optional |= set(files.GRAPHS.values()) - {files.ONNX}
        absent = {name for name in optional if not (path / name).exists()}
        require_whole(path, {n: h for n, h in manifest.runtime_hashes.items() if n not in absent})
        folder = cls(path, manifest)
        change = folder.edit()
        if not change:
            return folder
        if not allow_edited:
            raise ModelError(
                f"{change} So this is not the model that was evaluated. Restore it. To change a "
                "threshold, use `coach models threshold`. To run it as it is, with no version, "
                "give `coach predict` --allow-edited, or `load_model` allow_edited=True."
            )
        return cls(path, manifest, is_edited=True)

    def record(self) -> dict[str, Any]:
        """Return a version's `version.json`: empty for a run, or if it is damaged or edited."""
        if self.is_edited:
            return {}
        try:
            record = read_versioned(self.path / files.VERSION, 1)
        except ModelError:
            return {}
        return record if type(record.get("number")) is int else {}

    @property
    def run(self) -> str:
        """The id of the run that trained it."""
        return str(self.record().get("run", self.path.name))

    def edit(self) -> str | None:
        """Say what has changed since coach wrote the folder, if anything."""
        if self.manifest.was_edited:
            return f"{self.path / files.MANIFEST} has changed since coach wrote it."
        path = self.path / files.VERSION
        if not path.exists():
            is_version = self.path.parent.name == "versions" and self.path.name.isdecimal()
            return f"{path} is missing." if is_version else None
        try:
            record = read_versioned(path, 1)
        except ModelError as error:
            return str(error)
        hashes = record.get("hashes")  # Earlier releases recorded only the identity.
        if not isinstance(hashes, dict):
            hashes = {}
        altered = altered_files(self.path, {n: h for n, h in hashes.items() if self._has(n)})
        if files.PROFILE in hashes and not self._has(files.PROFILE):  # Its frame checks need it.
            return f"{self.path / files.PROFILE} is missing."
        if record.get("identity") != self.manifest.identity:
            altered.insert(0, files.MANIFEST)
        if altered:
            return f"{self.path / altered[0]} has changed since {path.name} was written."
        return None

    @property
    def precisions(self) -> list[str]:
        graphs = files.GRAPHS.items()
        return [p for p, name in graphs if name in self.manifest.hashes and self._has(name)]

    def chosen_precision(self, provider: str) -> str:
        """Return the precision that was chosen for this provider, or else fp32."""

        def read(fields: dict[str, Any]) -> tuple[str, str]:
            chosen = fields.get("precisions", {}).get(provider, {"chosen": "fp32"})["chosen"]
            return chosen, files.GRAPHS[chosen]

        chosen, name = self.manifest.parse(self.path, read)
        held = self.precisions
        if not held:
            raise ModelError(f"{self.path / files.MANIFEST} lists no graph. Export it again.")
        if chosen not in held and name in self.manifest.hashes:
            log.warning("Running in %s, as %s is missing.", held[0], self.path / name)
        return chosen if chosen in held else held[0]

    def _has(self, name: str) -> bool:
        return os.path.isfile(self.path / name)  # noqa: PTH113 (it never raises)


def require_whole(folder: Path, hashes: dict[str, str]) -> None:
    if altered := altered_files(folder, hashes):
        path = folder / altered[0]
        state = "is truncated or was changed" if path.exists() else "is missing"
        raise ModelError(
            f"{path} {state}, by the account of {files.MANIFEST}. Copy the model's files again, "
            "or export it again."
        )
