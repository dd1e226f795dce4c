"""Each dataset's state in a word and a few sentences: live, refused, failing or drifting."""

from collections.abc import Iterator
from dataclasses import dataclass

from coach_pipeline.home.gate import Decision
from coach_pipeline.home.history import rates_of
from coach_pipeline.home.layout import Home
from coach_pipeline.reporting.summary import show
from coach_pipeline.triggers import line
from coach_runtime import files
from coach_runtime.errors import CoachError

STATES = ("failing", "drifting", "refused", "training", "no model", "live")  # The worst first.


@dataclass(frozen=True)
class DatasetStatus:
    name: str
    sentences: dict[str, str]  # For each state that it is in, the worst first.

    @property
    def rank(self) -> int:
        return STATES.index(next(iter(self.sentences)))

    def __str__(self) -> str:
        return " ".join(f"{state.upper()}: {text}" for state, text in self.sentences.items())


def status_of(home: Home, name: str, failure: str | None, is_training: bool) -> DatasetStatus:
    """Describe a dataset. `failure` is why its last run failed, if it did."""
    found = {"failing": failure} if failure else {}
    if is_training:
        found["training"] = "A run is queued or under way."
    try:
        for state, sentence in _stored_states(home, name):
            found[state] = sentence
    except (CoachError, OSError) as error:
        found["failing"] = str(error)
    return DatasetStatus(name, {state: found[state] for state in STATES if state in found})


def _stored_states(home: Home, name: str) -> Iterator[tuple[str, str]]:
    registry = home.registry(name)
    if version := registry.current_number():
        escapes, rejects = (show(rate, kind) for kind, rate in rates_of(registry.current).items())
        yield "live", f"Version {version}. Escapes: {escapes}. False rejects: {rejects}."
    else:
        yield "no model", "None has been promoted."
    run = home.latest(name)
    decision = Decision.read_or_none(home.runs(name) / run / files.GATE) if run else None
    if decision and decision.version is None:
        yield "refused", f"Run {run}. {decision.faults[0]}"
    if alarm := line.alarm_of(home, name):
        yield "drifting", alarm["message"]
