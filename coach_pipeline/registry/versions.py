"""`models/NAME/`: numbered versions that never change, and `current`, a link to one of them."""

import os
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import PARTIAL_SUFFIX, partial_path
from coach_pipeline.contract.errors import ModelError
from coach_pipeline.contract.hashes import altered_files, json_sha256
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.contract.stored import Stored
from coach_pipeline.registry.gate import Verdict
from coach_pipeline.runtime.model_folder import read_manifest
from coach_pipeline.storage.locks import holding

Action = Literal["promote", "rollback"]
RECORD, _HISTORY = "version.json", "history.json"
# Beside the model: its scores, and what a later run needs to start from it.
_KEPT = (files.MANIFEST, files.METRICS, files.REPORT, files.WEIGHTS, files.JOB)


class Version(Stored):
    number: int
    run: str
    identity: str
    created: datetime
    verdict: Verdict  # With faults, if it was forced through.


class Switch(BaseModel):
    action: Action
    version: int
    previous: int | None
    time: datetime


class SwitchLog(Stored):
    switches: list[Switch] = Field(default_factory=list)


def identity(manifest: Manifest) -> str:
    """Equal for two models that give the same answers, thresholds included."""
    return json_sha256([manifest.runtime_hashes, manifest.model_extra])


@dataclass(frozen=True)
class Registry:
    """Anyone may read at any time. Whoever calls `add` or `switch` must be within `locked`."""

    folder: Path

    @property
    def current(self) -> Path:
        return self.folder / "current"

    def path(self, number: int) -> Path:
        return self.folder / "versions" / str(number)

    def locked(self) -> AbstractContextManager[None]:
        return holding(self.folder / ".lock")

    def numbers(self) -> list[int]:
        names = (path.name for path in self.folder.glob("versions/*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def version(self, number: int) -> Version:
        if not self.path(number).is_dir():
            raise ModelError(f"{self.folder} has no version {number}. See `coach models list`.")
        return Version.read(self.path(number) / RECORD)

    def current_number(self) -> int | None:
        if not os.path.lexists(self.current):
            return None
        if self.current.is_symlink() and (name := self.current.readlink().name).isdecimal():
            return int(name)
        raise ModelError(
            f"{self.current} is not a link to a version, as after a copy that follows links. "
            "Remove it, then choose one with `coach models promote`."
        )

    def find(self, manifest: Manifest) -> int | None:
        """The version that is this very model."""
        wanted = identity(manifest)
        return next((n for n in self.numbers()[::-1] if self.version(n).identity == wanted), None)

    def history(self) -> list[Switch]:
        path = self.folder / _HISTORY
        return SwitchLog.read(path).switches if path.exists() else []

    def was_rolled_back(self, number: int) -> bool:
        for switch in reversed(self.history()):
            if number in (switch.version, switch.previous):
                return switch.action == "rollback" and switch.version != number
        return False

    def add(self, run_dir: Path, verdict: Verdict) -> int:
        """Copy a run's model in. The version appears whole or not at all."""
        self.history()  # One of a newer version is refused before anything is written.
        manifest, number = read_manifest(run_dir), max(self.numbers(), default=0) + 1
        for abandoned in self.folder.glob(f"versions/.*{PARTIAL_SUFFIX}"):
            shutil.rmtree(abandoned)
        partial = partial_path(self.path(number))
        partial.mkdir(parents=True)
        try:
            for name in (*manifest.hashes, *(n for n in _KEPT if (run_dir / n).exists())):
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(run_dir / name, partial / name)
            _require_whole(partial, run_dir)
            Version(
                number=number,
                run=run_dir.name,
                identity=identity(manifest),
                created=datetime.now(UTC),
                verdict=verdict.model_copy(update={"version": number}),
            ).write(partial / RECORD)
            for path in filter(Path.is_file, partial.rglob("*")):
                path.chmod(0o444)
                _flush(path)
            _flush(partial)
            partial.rename(self.path(number))
            _flush(partial.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        return number

    def switch(self, number: int, action: Action) -> None:
        self.version(number)
        _require_whole(self.path(number), self.path(number))
        if (previous := self.current_number()) == number:
            return
        switch = Switch(action=action, version=number, previous=previous, time=datetime.now(UTC))
        # The record first: if it cannot be written, nothing has changed.
        SwitchLog(switches=[*self.history(), switch]).write(self.folder / _HISTORY)
        link = partial_path(self.current)
        link.symlink_to(self.path(number).relative_to(self.folder))
        link.replace(self.current)
        _flush(self.folder)

    def make_current(self, number: int) -> None:
        self.version(number)  # Before the lock makes a folder for a name that is misspelt.
        with self.locked():
            self.switch(number, "promote")

    def roll_back(self, to: int | None = None) -> int:
        """By default, to the version that the current one was promoted over."""
        if not self.numbers():
            raise ModelError(f"Nothing has been promoted to {self.folder}. Check the name.")
        with self.locked():
            if to is None:
                now = self.current_number()
                promotions = [
                    s for s in self.history() if (s.action, s.version) == ("promote", now)
                ]
                if not promotions or (to := promotions[-1].previous) is None:
                    raise ModelError(
                        f"{self.folder} has no earlier version to go back to. "
                        "See `coach models list`."
                    )
            self.switch(to, "rollback")
        return to


def _require_whole(folder: Path, origin: Path) -> None:
    if altered := altered_files(folder, read_manifest(folder).runtime_hashes):
        raise ModelError(f"{origin / altered[0]} is missing or damaged, so it cannot go live.")


def _flush(path: Path) -> None:
    """So that a power cut cannot leave `current` naming files that never reached the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
