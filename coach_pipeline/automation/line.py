"""What a server's log says of the line: its reject rate and its drift."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from coach_pipeline.automation.webhook import notify
from coach_pipeline.contract.stored import Stored
from coach_pipeline.home.layout import Home
from coach_pipeline.reporting.plots import figure, panel
from coach_pipeline.serving.log_history import Row, count_parts, drift_windows, verdict_counts

_MAX_PARTS, _MIN_GROUP, _POINTS = 200_000, 25, 200
_CALM_WINDOWS = 3  # So many without drift end an alarm, so that a borderline one is told only once.
_UNITS = (("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1))


class _Told(Stored):
    """`drift.json`: whether the webhook has heard of the present alarm."""

    is_alarmed: bool = False


def reject_rates(log: Path) -> list[Row]:
    shown = min(count_parts(log), _MAX_PARTS)
    return verdict_counts(log, shown, max(shown // _POINTS, _MIN_GROUP))


def latest_drift(log: Path) -> list[Row]:
    return drift_windows(log, _POINTS)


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


def alarm_changes(home: Home, name: str, windows: Sequence[Row]) -> bool:
    """Whether an alarm has begun or ended since `tell_of_drift` last looked."""
    if (_Told.read_or_none(_path(home, name)) or _Told()).is_alarmed:
        return not any(window["drifted"] for window in windows[-_CALM_WINDOWS:])
    return bool(windows and windows[-1]["drifted"])


def tell_of_drift(home: Home, name: str, windows: Sequence[Row], **fields: object) -> str | None:
    """Once for each alarm. Returns a warning if the webhook could not be told."""
    if not alarm_changes(home, name, windows):
        return None
    last = windows[-1]
    home.state(name).mkdir(parents=True, exist_ok=True)
    _Told(is_alarmed=bool(last["drifted"])).write(_path(home, name))
    if not last["drifted"]:
        return None
    message = f"The images of {name} have drifted. {last['message']}"
    fields |= {"dataset": name, "version": last["model_version"], "score": last["score"]}
    return notify(home, "drifted", message, **fields)


def _path(home: Home, name: str) -> Path:
    return home.state(name) / "drift.json"
