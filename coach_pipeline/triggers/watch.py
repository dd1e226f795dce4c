"""Finds the datasets whose content no run has seen, a few seconds' work at a time."""

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import merge_settings
from coach_pipeline.triggers.attempts import last_attempt
from coach_pipeline.triggers.contents import Listing, list_dataset
from coach_runtime.errors import CoachError, DatasetError
from coach_runtime.storage import json_sha256, write_text
from coach_runtime.stored import Stored

LISTING_SECONDS, HASHING_SECONDS = 1.5, 1.5  # Of one look.
_ALIVE_SECONDS = 120

_TEMPORARY = re.compile(
    r"[~$#@].*|__MACOSX|lost\+found|System Volume Information|_*te?mp([-_. ].*)?|(?-i:tmp\w{8})"
    r"|.*(~|[-_.]te?mp|\.(part|partial|filepart|crdownload|download|incomplete))",
    re.IGNORECASE,
)


class Watched(BaseModel):
    signature: str = ""
    since: float = 0  # When the signature was first seen.
    listed_at: float = 0
    hashed_at: float = 0
    is_empty: bool = True
    content: str | None = None  # Known once the signature has stood still for long enough.


class _State(Stored):
    looked_at: float = 0
    datasets: dict[str, Watched] = Field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    name: str
    key: str  # The same until another run of the dataset begins, so asking twice does no harm.
    is_new: bool


def watched_names(home: Home) -> list[str]:
    return [name for name in home.dataset_names() if not _TEMPORARY.fullmatch(name)]


def unseen(home: Home, name: str, content: str) -> Change | None:
    attempt = last_attempt(home, name)
    if attempt and attempt.content == content:
        return None
    return Change(name, json_sha256([name, content, attempt and attempt.id])[:16], not attempt)


def trains_itself(home: Home, name: str) -> bool:
    """With a mistake in its settings it does, so that a failed run shows the mistake."""
    try:
        return merge_settings(home.layers(home.source(name))).auto_train
    except CoachError:
        return True


class Watcher:
    def __init__(self, home: Home) -> None:
        self._home, self._settle_seconds = home, home.settings().settle_seconds
        self._state = _State.read_or_none(self._path) or _State()  # It can all be found again.

    @property
    def _path(self) -> Path:
        return self._home.folder / "state" / "watch.json"

    @property
    def is_alive(self) -> bool:
        return time.time() - self._state.looked_at < _ALIVE_SECONDS

    def look(self, names: list[str]) -> None:
        """Those that have waited longest go first, so every dataset has its turn."""
        known = self._state.datasets
        known = self._state.datasets = {name: known.get(name) or Watched() for name in names}
        deadline = time.monotonic() + LISTING_SECONDS
        for name in sorted(names, key=lambda name: known[name].listed_at):
            self._list(name)
            if time.monotonic() > deadline:
                break
        deadline = time.monotonic() + HASHING_SECONDS
        due = [name for name, seen in known.items() if not seen.content and self._is_settled(seen)]
        for name in sorted(due, key=lambda name: known[name].hashed_at):
            if (listing := self._list(name)) and self._is_settled(known[name]):
                # Some time even after a slow listing, or it might never be finished.
                known[name].content = listing.content(max(deadline, time.monotonic() + 0.5))
                known[name].hashed_at = time.time()
            if time.monotonic() > deadline:
                break
        self._state.looked_at = time.time()
        self._path.parent.mkdir(exist_ok=True)
        write_text(self._path, self._state.model_dump_json())

    def changes(self) -> Iterator[Change]:
        for name, seen in self._state.datasets.items():
            if seen.content and (change := unseen(self._home, name, seen.content)):
                yield change

    def unsettled(self) -> list[str]:
        return [n for n, s in self._state.datasets.items() if not (s.content or s.is_empty)]

    def wait_until_settled(self, name: str, say: Callable[[str], None]) -> None:
        """For a run that nobody started by hand: a copy may have begun while it was queued."""
        seen = self._state.datasets.setdefault(name, Watched())
        if self._list(name) and not self._is_still(seen):
            say(f"Waiting until {name} has not changed for {self._settle_seconds:g} seconds.")
            while self._list(name) and not self._is_still(seen):
                time.sleep(min(self._settle_seconds, 2))

    def _is_still(self, seen: Watched) -> bool:
        return time.time() - seen.since >= self._settle_seconds

    def _is_settled(self, seen: Watched) -> bool:
        return not seen.is_empty and self._is_still(seen)

    def _list(self, name: str) -> Listing | None:
        seen = self._state.datasets[name]
        try:
            listing = list_dataset(self._home, name)
        except DatasetError:  # It has just been removed.
            return None
        seen.listed_at = time.time()
        if listing.signature != seen.signature:
            seen.signature, seen.since, seen.content = listing.signature, time.time(), None
            seen.is_empty = listing.is_empty
        return listing
