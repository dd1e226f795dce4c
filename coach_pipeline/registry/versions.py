"""`models/NAME/`: numbered versions that never change, and `current`, a link to one of them."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import Field

from coach_pipeline.contract import files
from coach_pipeline.contract.atomic import PARTIAL_SUFFIX, atomically, flush, partial_path, remove
from coach_pipeline.contract.errors import ModelError, NewerFormat
from coach_pipeline.contract.hashes import file_sha256
from coach_pipeline.contract.manifest import Manifest
from coach_pipeline.contract.stored import Stored
from coach_pipeline.datasets.classes import KnownIds, class_ids_of
from coach_pipeline.registry.gate import Decision
from coach_pipeline.registry.switches import Action, SwitchLog, repair, settle_draft
from coach_pipeline.runtime.model_folder import ModelFolder, log, require_whole
from coach_pipeline.storage.locks import holding, holding_if_free
from coach_pipeline.vision.detections import Id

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
        """None, with a warning, if it is damaged: one version must not block the others."""
        try:
            return Version.read(self.path(number) / files.VERSION)
        except NewerFormat:
            raise
        except ModelError as error:
            log.warning("Version %d is passed over. %s", number, error)
            return None

    def open(self, number: int) -> ModelFolder:
        """The version, provided that it is still what was promoted."""
        if not (path := self.path(number)).is_dir():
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
        if self.current.is_symlink() and (name := self.current.readlink().name).isdecimal():
            return int(name)
        raise ModelError(
            f"{self.current} is not a link to a version, as after a copy that follows links. "
            "Remove it, then choose one with `coach models promote`."
        )

    def live_manifest(self) -> Manifest | None:
        return Manifest.read_or_none(self.current)

    def switches(self) -> SwitchLog:
        return SwitchLog.of(self.folder, self.numbers(), self.current_number())

    def find(self, manifest: Manifest) -> int | None:
        """The whole version that is this very model."""
        for number in reversed(self.numbers()):
            record = self.record(number)
            if record and record.identity == manifest.identity and self.is_whole(number):
                return number
        return None

    def rolled_back_as(self, manifest: Manifest) -> int | None:
        """A version that was rolled back, and is this model or differs only in its thresholds."""
        current, switches, twins = self.current_number(), self.switches(), {}
        for number in self.numbers():
            try:
                theirs = Manifest.read(self.path(number))
            except ModelError:
                continue
            if theirs.weights_sha256 == manifest.weights_sha256:
                twins[number] = theirs.identity
        if current in twins:  # These weights are live, so only the thresholds were rejected.
            twins = {n: identity for n, identity in twins.items() if identity == manifest.identity}
        if current in twins:
            return None
        return next((number for number in twins if switches.was_rolled_back(number)), None)

    def class_ids(self) -> KnownIds:
        """The current version's, in its order, then those of classes that only others have."""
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
        manifest, number = Manifest.read(run_dir), decision.version or self.next_number()
        for abandoned in self._partial_versions():
            remove(abandoned)
        kept = [n for n in _KEPT if (run_dir / n).exists() and n not in manifest.hashes]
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
                hashes={name: file_sha256(partial / name) for name in (*kept, files.REPORT)},
            ).write(partial / files.VERSION)
            for path in filter(Path.is_file, partial.rglob("*")):
                path.chmod(0o444)
        flush(self.path(number).parent)

    def switch(self, number: int, action: Action, reason: str | None = None) -> None:
        """If this raises, `current` has not moved. The caller has checked the version."""
        previous = self.current_number()
        repair(self.folder, previous)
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

    @contextmanager
    def abandoned_copies(self, dry_run: bool) -> Iterator[list[Path]]:
        """Yield the half-copied versions of killed promotions, and repair the history.

        While a promotion is under way, it does neither.
        """
        with holding_if_free(self.folder / ".lock") as is_free:
            if is_free and not dry_run:
                with suppress(OSError, ModelError):  # A full disk must not stop the cleaning.
                    repair(self.folder, self.current_number())
            yield self._partial_versions() if is_free else []

    def _partial_versions(self) -> list[Path]:
        return list(self.folder.glob(f"versions/.*{PARTIAL_SUFFIX}"))

    def make_current(
        self, number: int, action: Action = "promote", reason: str | None = None
    ) -> None:
        self.open(number)  # Before the lock makes a folder for a name that is misspelt.
        with self.locked():
            self.switch(number, action, reason)

    def roll_back(self, reason: str | None = None) -> int:
        """To the version that the current one was promoted over, or the nearest whole one."""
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
