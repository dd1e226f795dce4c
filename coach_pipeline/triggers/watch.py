"""Decides which datasets need a run: for the sensor once they change, and for the schedule."""

import re
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from pydantic import BaseModel, Field

from coach_pipeline.datasets.index.listing import signature
from coach_pipeline.home.layout import Home
from coach_pipeline.home.settings import merge_settings
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers.attempts import Listing, inputs_of, last_attempt, list_dataset
from coach_runtime.errors import CoachError, DatasetError
from coach_runtime.storage import json_sha256, write_text
from coach_runtime.stored import Stored

_SCAN_SECONDS = 1.5  # For a scan's listing, and as much again for its hashing.
_SCHEDULE_SECONDS = 40  # Dagster allows a tick 60.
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
    """Return `auto_train`, or True if the settings have a mistake, so that a run shows it."""
    try:
        return merge_settings(home.layers(home.source(name))).auto_train
    except CoachError:
        return True


def decide_all(
    home: Home, busy: Collection[str], was_requested: Callable[[str], bool]
) -> dict[str, tuple[bool, str]]:
    """Return whether the schedule runs each dataset, and why.

    `was_requested` says whether the sensor has already had its run for a change's key.
    """
    is_watched = Watcher(home).is_alive
    deadline = time.monotonic() + _SCHEDULE_SECONDS

    def decide(name: str) -> tuple[bool, str]:
        if name in busy:
            return False, "a run of it is queued or under way"
        if not trains_itself(home, name):
            return False, "auto_train is off"
        if time.monotonic() > deadline:
            return True, "there was no time to compare it, so its run will"
        listing = list_dataset(home, name)
        if listing.is_empty:
            return False, "it is being sorted" if listing.is_being_sorted else "it is empty"
        content = listing.content(min(deadline, time.monotonic() + 5))
        change = unseen(home, name, content) if content else None
        if change or not content:
            if is_watched and not (change and was_requested(change.key)):
                return False, "the sensor will start its run once the files have settled"
            return True, "the data changed"
        project = Project(home, name, {})
        attempt = last_attempt(home, name)
        now = inputs_of(project)
        if not (attempt and attempt.inputs):
            return True, "its last run did not finish"
        if changed := [part for part in now if now[part] != attempt.inputs.get(part)]:
            return True, f"{' and '.join(changed)} changed"
        if attempt.failure:
            return False, f"nothing has changed since it failed: {attempt.failure:.200}"
        if project.settings.retrain:
            return True, "retrain is on"
        return False, "the data, the settings, the base weights and the trainer are unchanged"

    decisions = {}
    for name in watched_names(home):
        try:
            decisions[name] = decide(name)
        except (CoachError, OSError) as error:
            decisions[name] = False, str(error).removesuffix(".")
    return decisions


class Watcher:
    """Finds the datasets whose content no run has seen, a few seconds' work at a time."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._settle_seconds = home.settings().settle_seconds
        self._path = home.folder / "state" / "watch.json"
        self._state = _State.read_or_none(self._path) or _State()  # It can all be found again.

    @property
    def is_alive(self) -> bool:
        return time.time() - self._state.looked_at < _ALIVE_SECONDS

    def scan(self, names: list[str]) -> None:
        """List and hash datasets, those that have waited longest first, and save the state."""
        known = {name: self._state.datasets.get(name) or Watched() for name in names}
        self._state.datasets = known
        deadline = time.monotonic() + _SCAN_SECONDS
        for name in sorted(names, key=lambda name: known[name].listed_at):
            self._list(name)
            if time.monotonic() > deadline:
                break
        deadline = time.monotonic() + _SCAN_SECONDS
        due = [name for name, seen in known.items() if not seen.content and self._is_settled(seen)]
        for name in sorted(due, key=lambda name: known[name].hashed_at):
            listing = self._list(name)
            if listing and self._is_settled(known[name]):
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
        """Wait for the end of a copy, which may have begun while the run was queued."""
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
        current = signature(listing.stamps)
        if current != seen.signature:
            seen.signature = current
            seen.since = time.time()
            seen.content = None
            seen.is_empty = listing.is_empty
        return listing
