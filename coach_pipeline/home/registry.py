"""`models/NAME/`: numbered versions, whose models never change, and the link `current`.

history.json lists each switch of that link. A switch is written as a draft, and takes place when
the link is renamed, so a kill at any moment leaves the two in agreement.
"""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from coach_pipeline.accounts import user_name
from coach_pipeline.datasets.classes import KnownIds, class_ids_of
from coach_pipeline.home.gate import Decision
from coach_pipeline.locks import holding, holding_if_free
from coach_pipeline.reporting.page import with_banner
from coach_runtime import files
from coach_runtime.errors import DamagedFile, ModelError, NewerFormat
from coach_runtime.images.detections import Id
from coach_runtime.models.folder import ModelFolder, log, require_whole
from coach_runtime.models.manifest import Manifest
from coach_runtime.storage import (
    PARTIAL_SUFFIX,
    atomically,
    file_sha256,
    flush,
    partial_path,
    remove,
)
from coach_runtime.stored import Stored

Action = Literal["promote", "rollback"]
_HISTORY = "history.json"
_DRAFT = ".history.next.json"
_LEFT_LINKS = f".current.*{PARTIAL_SUFFIX}"  # What a killed switch leaves.
# Beside the model: its scores, what a later run starts from, and what is known of its images.
_KEPT = (files.MANIFEST, files.METRICS, files.WEIGHTS, files.JOB, files.DATASET, files.PROFILE)


class Version(Stored):
    number: int
    run: str
    identity: str
    created: datetime
    verdict: Decision  # With faults, if it was forced through.
    hashes: dict[str, str] = Field(default_factory=dict)  # Of the files that the manifest omits.
    pinned_from: int | None = None  # The version whose thresholds were changed by hand.
    dataset: str | None = None  # In an exported folder, whose own name may be any.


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

    def record(self, number: int) -> Version | None:
        """Return the version's record. If it is damaged, warn and return None."""
        try:
            return Version.read(self.path(number) / files.VERSION)
        except NewerFormat:
            raise
        except ModelError as error:
            log.warning("Version %d is passed over. %s", number, error)
            return None

    def open(self, number: int) -> ModelFolder:
        """Return the version's folder. Raise ModelError unless it is still what was promoted."""
        path = self.path(number)
        if not path.is_dir():
            raise ModelError(f"{self.folder} has no version {number}. See `coach models list`.")
        Version.read(path / files.VERSION)
        folder = ModelFolder(path, Manifest.read(path))
        require_whole(path, folder.manifest.runtime_hashes)
        if change := folder.edit():
            raise ModelError(f"{change} Restore it, or choose another version.")
        return folder

    def is_whole(self, number: int) -> bool:
        try:
            self.open(number)
        except NewerFormat:
            raise
        except ModelError as error:
            log.warning("Version %d is passed over. %s", number, error)
            return False
        return True

    def current_number(self) -> int | None:
        if not os.path.lexists(self.current):
            return None
        name = self.current.readlink().name if self.current.is_symlink() else ""
        if name.isdecimal():
            return int(name)
        raise ModelError(
            f"{self.current} is not a link to a version, as after a copy that follows links. "
            "Remove it, then choose one with `coach models promote`."
        )

    def live_manifest(self) -> Manifest | None:
        return Manifest.read_or_none(self.current)

    def switches(self) -> "SwitchLog":
        return SwitchLog.of(self.folder, self.numbers(), self.current_number())

    def find(self, manifest: Manifest) -> int | None:
        """Return the whole version that is this very model, if any."""
        for number in reversed(self.numbers()):
            record = self.record(number)
            if record and record.identity == manifest.identity and self.is_whole(number):
                return number
        return None

    def rolled_back_as(self, manifest: Manifest) -> int | None:
        """Return a rolled-back version that is this model, or differs only in its thresholds."""
        current = self.current_number()
        history = self.switches()
        twins = {}
        for number in self.numbers():
            with suppress(ModelError):
                theirs = Manifest.read(self.path(number))
                if theirs.weights_sha256 == manifest.weights_sha256:
                    twins[number] = theirs.identity
        if current in twins:  # These weights are live, so only the thresholds were rejected.
            twins = {n: identity for n, identity in twins.items() if identity == manifest.identity}
        if current in twins:
            return None
        return next(filter(history.was_rolled_back, twins), None)

    def class_ids(self) -> KnownIds:
        """Return the current version's ids, in its order, then those that only others have."""
        known: dict[str, Id | None] = {}
        for folder in (self.current, *map(self.path, reversed(self.numbers()))):
            try:
                ids = Manifest.read(folder).parse(folder, class_ids_of)
            except ModelError:
                continue
            taken = set(known.values()) - {None}
            known |= {n: id_ for n, id_ in ids.items() if n not in known and id_ not in taken}
        return known

    def next_number(self) -> int:
        return max(self.numbers(), default=0) + 1

    def add(
        self, run_dir: Path, decision: Decision, report: str, pinned_from: Version | None = None
    ) -> None:
        """Copy a run's model in, as the version that the decision gives, whole or not at all."""
        self.switches()  # One of a newer version is refused before anything is written.
        manifest = Manifest.read(run_dir)
        number = decision.version or self.next_number()
        for abandoned in self._partial_versions():
            remove(abandoned)
        kept = [n for n in _KEPT if (run_dir / n).exists() and n not in manifest.hashes]
        kept += [str(path.relative_to(run_dir)) for path in run_dir.glob(f"{files.GOLDEN}/*/*")]
        with atomically(self.path(number)) as partial:
            for name in (*manifest.hashes, *kept):
                (partial / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(run_dir / name, partial / name)
            require_whole(partial, manifest.runtime_hashes)
            (partial / files.REPORT).write_text(report, encoding="utf-8")
            Version(
                number=number,
                run=pinned_from.run if pinned_from else run_dir.name,
                pinned_from=pinned_from.number if pinned_from else None,
                identity=manifest.identity,
                created=datetime.now(UTC),
                verdict=decision,
                hashes={name: file_sha256(partial / name) for name in kept},
            ).write(partial / files.VERSION)
            for path in filter(Path.is_file, partial.rglob("*")):
                path.chmod(0o444)
        flush(self.path(number).parent)

    def make_current(
        self, number: int, action: Action = "promote", reason: str | None = None
    ) -> None:
        self.open(number)  # Before the lock makes a folder for a name that is misspelt.
        with self.locked():
            self.switch(number, action, reason)

    def roll_back(self, reason: str | None = None) -> int:
        """Switch to the version that the current one replaced, or the nearest whole one."""
        if not self.numbers():
            raise ModelError(f"Nothing has been promoted to {self.folder}. Check the name.")
        with self.locked():
            for number in self.switches().predecessors(self.current_number()):
                if self.is_whole(number):
                    self.switch(number, "rollback", reason)
                    return number
        raise ModelError(
            f"{self.folder} has no earlier version to go back to. See `coach models list`."
        )

    def switch(self, number: int, action: Action, reason: str | None = None) -> None:
        """Point `current` at a checked version. If this raises, `current` has not moved."""
        previous = self.current_number()
        _repair(self.folder, previous)
        if previous == number:
            return
        history = self.switches()
        link = partial_path(self.current)
        try:
            link.symlink_to(self.path(number).relative_to(self.folder))
            history.write_draft(self.folder, action, number, previous, reason)
            link.replace(self.current)
        finally:
            # The switch stands or falls by the link. Until it is settled, readers use the draft.
            with suppress(OSError):
                remove(link)
                flush(self.folder)
                settle_draft(self.folder, self.current_number())
        with suppress(OSError, ModelError):
            self._set_banner(number, "")
            if action == "rollback" and previous:
                self._set_banner(previous, self.switches().switches[-1].describe_rollback())

    def _set_banner(self, number: int, warning: str) -> None:
        """Put a warning on top of the version's report and its run's, or take it away."""
        record = Version.read(self.path(number) / files.VERSION)
        # A version of an earlier release would no longer load, as it has its report's hash.
        folders = [] if files.REPORT in record.hashes else [self.path(number)]
        if not record.pinned_from:
            folders.append(self.folder.parents[1] / "runs" / self.folder.name / record.run)
        for path in filter(Path.is_file, (folder / files.REPORT for folder in folders)):
            page = path.read_text("utf-8", "replace")
            changed = with_banner(page, warning)
            if changed != page:
                with atomically(path) as partial:
                    partial.write_text(changed, "utf-8")
                    shutil.copymode(path, partial)

    @contextmanager
    def abandoned_copies(self, dry_run: bool) -> Iterator[list[Path]]:
        """Yield the half-copied versions of killed promotions, and repair the history.

        While a promotion is under way, it does neither.
        """
        with holding_if_free(self.folder / ".lock") as is_free:
            if is_free and not dry_run:
                with suppress(OSError, ModelError):  # A full disk must not stop the cleaning.
                    _repair(self.folder, self.current_number())
            yield self._partial_versions() if is_free else []

    def _partial_versions(self) -> list[Path]:
        return list(self.folder.glob(f"versions/.*{PARTIAL_SUFFIX}"))


class Switch(BaseModel):
    action: Action
    version: int
    previous: int | None
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    user: str | None = None  # Earlier releases kept neither.
    reason: str | None = None

    def describe_rollback(self) -> str:
        reason = f" The reason: {self.reason}" if self.reason else ""
        return (
            f"Version {self.previous} is not live. {self.user} rolled it back to version "
            f"{self.version} on {self.time:%Y-%m-%d at %H:%M} UTC.{reason}"
        )


class SwitchLog(Stored):
    switches: list[Switch]

    @classmethod
    def of(cls, folder: Path, numbers: Sequence[int], current: int | None) -> Self:
        """Read the history. Without the file, infer it from the versions' order and `current`."""
        draft = cls.read_or_none(folder / _DRAFT)
        if draft and draft.ends_with(current):
            return draft
        path = folder / _HISTORY
        if path.exists():
            try:
                return cls.read(path).without_unfinished(folder, current)
            except DamagedFile:
                log.warning("%s is damaged, so the versions' order stands in for it.", path)
        if current is None:
            return cls(switches=[])
        order: list[int | None] = [None, *numbers]
        switches = [
            Switch(action="promote", version=n or 0, previous=p) for p, n in pairwise(order)
        ]
        switches += [
            Switch(action="rollback", version=current, previous=n) for n in numbers if n > current
        ]
        return cls(switches=switches)

    def without_unfinished(self, folder: Path, current: int | None) -> Self:
        """Drop a last switch that was killed before it moved `current`."""
        # Earlier releases wrote history.json first. The link that they left shows such a kill.
        if self.switches and self.switches[-1].previous == current:
            for link in folder.glob(_LEFT_LINKS):
                with suppress(OSError):
                    if link.readlink().name == str(self.switches[-1].version):
                        return self.model_copy(update={"switches": self.switches[:-1]})
        return self

    def ends_with(self, version: int | None) -> bool:
        return bool(self.switches) and self.switches[-1].version == version

    def write_draft(
        self, folder: Path, action: Action, version: int, previous: int | None, reason: str | None
    ) -> None:
        """Write this history and one more switch, for `settle_draft` to keep or discard."""
        reason = reason and reason.encode(errors="backslashreplace").decode()
        switch = Switch(
            action=action, version=version, previous=previous, user=user_name(), reason=reason
        )
        SwitchLog(switches=[*self.switches, switch]).write(folder / _DRAFT)
        flush(folder)

    def was_rolled_back(self, number: int) -> bool:
        for switch in reversed(self.switches):
            if number in (switch.version, switch.previous):
                return switch.action == "rollback" and switch.version != number
        return False

    def predecessors(self, number: int | None) -> Iterator[int]:
        """Yield the version that this one was last promoted over, then that one's, and so on."""
        for switch in reversed(self.switches):
            if (switch.action, switch.version) == ("promote", number) and switch.previous:
                number = switch.previous
                yield number


def settle_draft(folder: Path, current: int | None) -> None:
    """Make the draft the history if its switch took place, and discard it if not."""
    path = folder / _DRAFT
    draft = SwitchLog.read_or_none(path)
    if draft and draft.ends_with(current):
        path.replace(folder / _HISTORY)
    else:
        path.unlink(missing_ok=True)


def _repair(folder: Path, current: int | None) -> None:
    """Bring history.json into line with `current`, and remove what a killed switch left."""
    settle_draft(folder, current)
    links = list(folder.glob(_LEFT_LINKS))
    stored = SwitchLog.read_or_none(folder / _HISTORY) if links else None
    if stored:
        repaired = stored.without_unfinished(folder, current)
        if repaired != stored:
            repaired.write(folder / _HISTORY)
    for path in (*links, *folder.glob(f".*history*{PARTIAL_SUFFIX}")):
        path.unlink()
