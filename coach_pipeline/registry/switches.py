"""`history.json`: every change of a registry's current version.

A switch writes the new history as a draft, moves `current`, and then renames the draft. The draft
counts from the moment that `current` agrees with it, so a kill at any step leaves the two agreed.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from coach_pipeline.contract.atomic import PARTIAL_SUFFIX, flush
from coach_pipeline.contract.errors import DamagedFile
from coach_pipeline.contract.stored import Stored
from coach_pipeline.runtime.model_folder import log
from coach_pipeline.storage.accounts import user_name

Action = Literal["promote", "rollback"]
_FILE_NAME = "history.json"
_DRAFT_NAME = ".history.next.json"


class Switch(BaseModel):
    action: Action
    version: int
    previous: int | None
    time: datetime = Field(default_factory=lambda: datetime.now(UTC))
    user: str | None = None  # Earlier releases kept neither.
    reason: str | None = None


class SwitchLog(Stored):
    switches: list[Switch]

    @classmethod
    def of(cls, folder: Path, numbers: Sequence[int], current: int | None) -> Self:
        """Without the file, versions count as promoted in order, then rolled back to `current`."""
        draft = cls.read_or_none(folder / _DRAFT_NAME)
        if draft and draft.ends_with(current):
            return draft
        if (path := folder / _FILE_NAME).exists():
            try:
                return cls.read(path)._without_unfinished(folder, current)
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

    def _without_unfinished(self, folder: Path, current: int | None) -> Self:
        """Drop a last switch that was killed before it moved `current`."""
        # Earlier releases wrote history.json first. The link that they left shows such a kill.
        if self.switches and self.switches[-1].previous == current:
            for link in folder.glob(f".current.*{PARTIAL_SUFFIX}"):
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
        SwitchLog(switches=[*self.switches, switch]).write(folder / _DRAFT_NAME)
        flush(folder)

    def was_rolled_back(self, number: int) -> bool:
        for switch in reversed(self.switches):
            if number in (switch.version, switch.previous):
                return switch.action == "rollback" and switch.version != number
        return False

    def predecessors(self, number: int | None) -> Iterator[int]:
        """The version that this one was last promoted over, then that one's, and so on."""
        for switch in reversed(self.switches):
            if (switch.action, switch.version) == ("promote", number) and switch.previous:
                yield (number := switch.previous)


def settle_draft(folder: Path, current: int | None) -> None:
    """Make the draft the history if its switch took place, and discard it if not."""
    path = folder / _DRAFT_NAME
    draft = SwitchLog.read_or_none(path)
    if draft and draft.ends_with(current):
        path.replace(folder / _FILE_NAME)
    else:
        path.unlink(missing_ok=True)


def repair(folder: Path, current: int | None) -> None:
    """Bring history.json into line with `current`, and remove what a killed switch left."""
    settle_draft(folder, current)
    links = list(folder.glob(f".current.*{PARTIAL_SUFFIX}"))
    stored = SwitchLog.read_or_none(folder / _FILE_NAME) if links else None
    if stored:
        repaired = stored._without_unfinished(folder, current)
        if repaired != stored:
            repaired.write(folder / _FILE_NAME)
    for path in (*links, *folder.glob(f".*history*{PARTIAL_SUFFIX}")):
        path.unlink()
