"""`history.json`: every change of a registry's current version."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, Field

from coach_pipeline.contract.errors import DamagedFile
from coach_pipeline.contract.stored import Stored
from coach_pipeline.runtime.model_folder import log
from coach_pipeline.storage.accounts import user_name

Action = Literal["promote", "rollback"]
_FILE_NAME = "history.json"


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
        if (path := folder / _FILE_NAME).exists():
            try:
                return cls.read(path)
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

    def append(
        self, folder: Path, action: Action, version: int, previous: int | None, reason: str | None
    ) -> None:
        reason = reason and reason.encode(errors="backslashreplace").decode()
        self.switches.append(
            Switch(
                action=action, version=version, previous=previous, user=user_name(), reason=reason
            )
        )
        self.write(folder / _FILE_NAME)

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
