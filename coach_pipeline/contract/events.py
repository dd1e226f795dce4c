"""What a trainer reports: one JSON object per line of its stdout."""

import json
from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class Event(BaseModel):
    """Any event. One of a type that this version does not know is kept whole, as a plain Event."""

    model_config = ConfigDict(frozen=True, extra="allow")

    type: str
    version: int = 1


class Started(Event):
    type: Literal["started"] = "started"
    task: str
    device: str
    device_name: str


class Progress(Event):
    """Slow work other than optimisation, such as computing features."""

    type: Literal["progress"] = "progress"
    task: str
    done: int
    total: int


class Step(Event):
    """One optimiser step. Steps and epochs count from 1."""

    type: Literal["step"] = "step"
    step: int
    total_steps: int = Field(ge=1)
    epoch: int
    loss: float
    learning_rate: float
    terms: dict[str, float] = Field(default_factory=dict)
    unit: str = "examples"
    units_per_second: float | None = None
    seconds_left: float | None = None


class Epoch(Event):
    """The end of an epoch, with the PyTorch model's validation metrics."""

    type: Literal["epoch"] = "epoch"
    epoch: int
    total_epochs: int
    step: int
    loss: float
    metrics: dict[str, float]
    best: bool


class Checkpoint(Event):
    type: Literal["checkpoint"] = "checkpoint"
    step: int


class Controlled(Event):
    """The answer to a live command, which was obeyed or refused after `step`."""

    type: Literal["control"] = "control"
    id: str
    action: str
    values: dict[str, float]
    accepted: bool
    message: str
    step: int


class Artifact(Event):
    """A finished file in the run folder."""

    type: Literal["artifact"] = "artifact"
    name: str
    sha256: str


class Notice(Event):
    """Something to tell the user that is not a fault, such as the start of a download."""

    type: Literal["notice"] = "notice"
    message: str


class Warned(Event):
    type: Literal["warning"] = "warning"
    message: str


class Failed(Event):
    type: Literal["failed"] = "failed"
    message: str
    error: str = "TrainingError"


class Finished(Event):
    type: Literal["finished"] = "finished"
    task: str
    results: dict[str, Any] = Field(default_factory=dict)


class Log(Event):
    """A line of ordinary output from the trainer, podman or an image build."""

    type: Literal["log"] = "log"
    text: str


_BY_TYPE = {kind.model_fields["type"].default: kind for kind in Event.__subclasses__()}


def parse_event(line: str) -> Event:
    """Return the line's event, or a Log of it: a library's stray print must not break a run."""
    try:
        fields = json.loads(line)
        event = _BY_TYPE.get(fields["type"], Event).model_validate(fields)
        event.model_dump_json()  # Refuses what could not be stored, such as a lone surrogate.
    except (ValueError, TypeError, KeyError, RecursionError):
        return Log(text=line.rstrip("\r\n"))
    return event


Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """Do nothing, as the listener of work that nobody watches."""
