"""What a scheduled tick does with each dataset, and why."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from coach_pipeline.home.layout import Home
from coach_pipeline.stages.project import Project
from coach_pipeline.triggers.attempts import inputs_of, last_attempt
from coach_pipeline.triggers.contents import list_dataset
from coach_pipeline.triggers.watch import Watcher, trains_itself, unseen, watched_names
from coach_runtime.errors import CoachError

_SECONDS = 40  # Dagster allows a tick 60.


@dataclass(frozen=True)
class Ruling:
    name: str
    runs: bool
    reason: str


def decide_all(
    home: Home, busy: Collection[str], was_requested: Callable[[str], bool]
) -> Iterator[Ruling]:
    """`was_requested` says whether the sensor has already had its run for a change's key."""
    is_watched = Watcher(home).is_alive
    deadline = time.monotonic() + _SECONDS

    def decide(name: str) -> tuple[bool, str]:
        if name in busy:
            return False, "a run of it is queued or under way"
        if not trains_itself(home, name):
            return False, "auto_train is off"
        if time.monotonic() > deadline:
            return True, "there was no time to compare it, so its run will"
        if (listing := list_dataset(home, name)).is_empty:
            return False, "it is empty"
        content = listing.content(min(deadline, time.monotonic() + 5))
        change = unseen(home, name, content) if content else None
        if change or not content:
            if is_watched and not (change and was_requested(change.key)):
                return False, "the sensor will start its run once the files have settled"
            return True, "the data changed"
        project, attempt = Project(home, name, {}), last_attempt(home, name)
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

    for name in watched_names(home):
        try:
            yield Ruling(name, *decide(name))
        except (CoachError, OSError) as error:
            yield Ruling(name, False, str(error).removesuffix("."))
