"""`state/webhook/`: the events that the webhook has not accepted yet, one file each."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self

from pydantic import AwareDatetime, Field

from coach_pipeline.contract.atomic import flush
from coach_pipeline.contract.stored import Stored
from coach_pipeline.storage.locks import holding

MAX_EVENTS = 1000
MAX_AGE = timedelta(days=7)
_FIRST_DELAY = timedelta(seconds=10)
_MAX_DELAY = timedelta(minutes=10)


class UnsentEvent(Stored):
    """`NUMBER-ID.json`. It never holds the webhook's address, which is a secret."""

    body: dict[str, Any]
    created: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))
    tries: int = Field(default=0, ge=0)
    next_try: AwareDatetime | None = None
    is_rejected: bool = False  # The webhook is up, and objects to this very body.

    @property
    def is_due(self) -> bool:
        if self.next_try is None:
            return True
        wait = self.next_try - datetime.now(UTC)
        # A longer wait than any delay means that the clock was put back.
        return not timedelta(0) < wait <= _MAX_DELAY

    @property
    def is_expired(self) -> bool:
        return datetime.now(UTC) - self.created > MAX_AGE

    def postponed(self, is_rejected: bool) -> Self:
        """Return the event after a failed try. Each delay is twice the last, up to a limit."""
        delay = min(_FIRST_DELAY * 2 ** min(self.tries, 10), _MAX_DELAY)
        next_try = datetime.now(UTC) + delay
        changes = {"tries": self.tries + 1, "next_try": next_try, "is_rejected": is_rejected}
        return self.model_copy(update=changes)


@dataclass(frozen=True)
class Outbox:
    folder: Path

    @property
    def sender_lock(self) -> Path:
        """Whoever sends, rewrites or removes events holds this. Adding one does not wait for it."""
        return self.folder / "sending.lock"

    def paths(self) -> list[Path]:
        """Return the events' files, the oldest first."""
        paths = self.folder.glob("*-*.json")
        return sorted((path for path in paths if _number(path)), key=_number)

    def add(self, body: dict[str, Any]) -> None:
        """Store an event behind the others, unless one with its id is there already."""
        ending = f"-{body['id']}.json"
        with holding(self.folder / "adding.lock"):
            paths = self.paths()
            if any(path.name.endswith(ending) for path in paths):
                return
            number = max(map(_number, paths), default=0) + 1
            UnsentEvent(body=body).write(self.folder / f"{number}{ending}")
            flush(self.folder)


def _number(path: Path) -> int:
    """Return an event's place in the order, or 0 for a file that is no event."""
    digits = path.name.partition("-")[0]
    return int(digits) if digits.isdecimal() else 0
