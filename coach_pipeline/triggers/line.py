"""What a server's log says of the line: its reject rate and its drift."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from coach_pipeline.home.layout import Home
from coach_pipeline.home.webhook import send_waiting, store_event
from coach_pipeline.labelling.links import BATCH, page_url
from coach_pipeline.reporting.plots import figure, panel
from coach_runtime.errors import CoachError
from coach_runtime.station.log.history import Row, count_parts, drift_windows, verdict_counts
from coach_runtime.storage import json_sha256
from coach_runtime.stored import Stored
from coach_runtime.verdicts.drift import CALM_WINDOWS, NEXT_STEP

_MAX_PARTS, _MIN_GROUP, _POINTS = 200_000, 25, 200
_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


class _Alarm(Stored):
    """`drift.json`: the last window that was looked at for alarms, and the state after it."""

    format_version: int = 3
    is_alarmed: bool = False
    window_id: int | None = None  # Version 1 has neither.
    window_time: str | None = None
    batch_due: str | None = None  # When an alarm began that has no review batch yet. Since 3.


@dataclass(frozen=True)
class AlarmChanges:
    """What has happened since `tell_of_drift` last looked."""

    begun: list[Row]  # The first window of each new alarm, even of one that is over.
    has_ended: bool
    is_alarmed: bool


def reject_rates(log: Path) -> list[Row]:
    shown = min(count_parts(log), _MAX_PARTS)
    return verdict_counts(log, shown, max(shown // _POINTS, _MIN_GROUP))


def latest_drift(log: Path, name: str | None = None) -> list[Row]:
    return drift_windows(log, _POINTS, name)


def standing_alarm(windows: Sequence[Row]) -> Row | None:
    """Return the last window with drift, unless enough calm ones have ended its alarm."""
    return next((one for one in windows[::-1][:CALM_WINDOWS] if one["drifted"]), None)


def alarm_of(home: Home, name: str) -> Row | None:
    return standing_alarm(drift_windows(home.logs(name)[0], CALM_WINDOWS, name))


def drifting_datasets(home: Home) -> list[str]:
    """Return those with a standing alarm. A log that cannot be read fails its own dataset's run."""
    found = []
    for name in home.dataset_names():
        with suppress(CoachError):
            if alarm_of(home, name):
                found.append(name)
    return found


def next_step(name: str) -> str:
    """Say what to do about a dataset's drift alarm."""
    return (
        f"{NEXT_STEP} If the change is meant, label the review batch, and coach trains on it. "
        f"Run `coach sort {shlex.quote(name)}`, or open {page_url(name, BATCH)}"
    )


def plot_rates(groups: Sequence[Row]) -> str:
    rates = {kind: [100 * one[kind] / one["parts"] for one in groups] for kind in ("nok", "error")}
    return _plot("Parts, in %", groups, rates)


def plot_drift(windows: Sequence[Row]) -> str:
    scores = {"score": [one["score"] or 0 for one in windows], "alarm": [1.0] * len(windows)}
    return _plot("Drift", windows, scores)


def _plot(title: str, rows: Sequence[Row], lines: dict[str, list[float]]) -> str:
    times = [datetime.fromisoformat(row["time"]) for row in rows]
    seconds = [(time - min(times)).total_seconds() for time in times]
    unit, length = next((one for one in _UNITS if max(seconds) >= 3 * one[1]), _UNITS[-1])
    places = [one / length for one in seconds]
    points = {name: list(zip(places, values, strict=True)) for name, values in lines.items()}
    return figure([panel(title, f"{unit} since {min(times):%Y-%m-%d %H:%M} UTC", points)])


def alarm_changes(home: Home, name: str, windows: Sequence[Row]) -> AlarmChanges:
    """Follow the alarm through every window that is new. `windows` are the log's latest."""
    told = _Alarm.read_or_none(_path(home, name)) or _Alarm()
    windows = _extend_back(told, home.logs(name)[0], name, windows)
    is_alarmed = told.is_alarmed
    begun = []
    for row in range(_first_new_row(told, windows), len(windows)):
        if is_alarmed:
            recent = windows[max(row + 1 - CALM_WINDOWS, 0) : row + 1]
            is_alarmed = any(window["drifted"] for window in recent)
        elif windows[row]["drifted"]:
            is_alarmed = True
            begun.append(windows[row])
    return AlarmChanges(begun, told.is_alarmed and not is_alarmed, is_alarmed)


def _extend_back(told: _Alarm, log: Path, name: str, windows: Sequence[Row]) -> Sequence[Row]:
    """Return `windows`, with the earlier ones that have not been looked at."""
    if not windows or told.window_id is None or told.window_id >= windows[0]["id"]:
        return windows
    last_id = windows[-1]["id"]
    # The server may have logged more meanwhile.
    longer = drift_windows(log, last_id - told.window_id + _POINTS, name)
    return [window for window in longer if window["id"] <= last_id]


def _first_new_row(told: _Alarm, windows: Sequence[Row]) -> int:
    if told.format_version == 1:  # It does not say how far it got, and old alarms are no news.
        return max(len(windows) - 1, 0)
    for row, window in enumerate(windows):
        # A new log counts from 1 again, so the id is not enough.
        if (window["id"], window["time"]) == (told.window_id, told.window_time):
            return row + 1
    return 0


def tell_of_drift(home: Home, name: str, windows: Sequence[Row], **fields: object) -> str | None:
    """Send one event for each new alarm. Return a warning if the webhook has yet to hear of it."""
    if not windows:
        return None
    changes = alarm_changes(home, name, windows)
    warning = None
    for window in changes.begun:
        message = f"The images of {name} have drifted. {window['message']}\n{next_step(name)}"
        facts = {
            # The same id each time, in case this process dies before it notes the alarm as told.
            "id": json_sha256([name, window["id"], window["time"]])[:32],
            "time": window["time"],
            "dataset": name,
            "version": window["model_version"],
            "score": window["score"],
            "review_url": page_url(name, BATCH),
        }
        warning = store_event(home, "drifted", message, **fields, **facts)
    last = windows[-1]
    told = _Alarm(is_alarmed=changes.is_alarmed, window_id=last["id"], window_time=last["time"])
    told.batch_due = changes.begun[-1]["time"] if changes.begun else batch_due(home, name)
    home.state(name).mkdir(parents=True, exist_ok=True)
    told.write(_path(home, name))
    if not changes.begun:
        return None
    return warning or send_waiting(home, at_once=True)


def batch_due(home: Home, name: str) -> str | None:
    """Return when the alarm began that has been told of, and has no review batch yet."""
    return (_Alarm.read_or_none(_path(home, name)) or _Alarm()).batch_due


def note_batch(home: Home, name: str, alarm: str | None) -> None:
    """Record that the alarm which `batch_due` gave has its batch."""
    told = _Alarm.read_or_none(_path(home, name))
    if alarm and told and told.batch_due == alarm:
        told.model_copy(update={"batch_due": None}).write(_path(home, name))


def _path(home: Home, name: str) -> Path:
    return home.state(name) / "drift.json"
