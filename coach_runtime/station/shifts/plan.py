"""When a plant's shifts begin, by its own clocks."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from itertools import pairwise
from typing import Any, NamedTuple, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import tzlocal

from coach_runtime.errors import InputError, SettingsError
from coach_runtime.locations import home_folder
from coach_runtime.yaml_text import parse_yaml

DEFAULT_SHIFTS = ("06:00", "14:00", "22:00")
_CLOCK = re.compile(r"([01]?\d|2[0-3])(?:[:.]([0-5]\d))?", re.ASCII)
_YEARS = range(2000, 3000)
_DAY = timedelta(days=1)


class Period(NamedTuple):
    """In UTC, in which a shift is an hour longer or shorter when the clocks change."""

    start: datetime
    end: datetime


def check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("give a name such as UTC or Europe/Berlin") from None
    return name


def parse_shifts(given: object) -> tuple[str, ...]:
    """Return the starts as HH:MM, from a list or a text with commas. The first begins the day."""
    texts = given if isinstance(given, list | tuple) else str(given).split(",")
    found = [_CLOCK.fullmatch(str(text).strip()) for text in texts]
    starts = [f"{int(one[1]):02}:{one[2] or '00'}" for one in found if one]
    if not starts or len(set(starts)) < len(texts):
        raise ValueError("give the time at which each shift starts, such as 06:00, 14:00, 22:00")
    return tuple(sorted(starts, key=lambda start: (start < starts[0], start)))


@dataclass(frozen=True)
class ShiftPlan:
    timezone: str
    shifts: tuple[str, ...] = DEFAULT_SHIFTS

    @classmethod
    def choose(cls, *layers: Mapping[str, Any]) -> Self:
        """Take each setting from the first layer that has it, or the home, or this machine."""
        given: dict[str, Any] = {}
        for layer in reversed((*layers, _of_the_home())):
            given |= {name: value for name, value in layer.items() if value}
        name = "timezone"
        try:
            zone = check_timezone(str(given.get(name) or tzlocal.get_localzone_name() or "UTC"))
            name = "shifts"
            return cls(zone, parse_shifts(given.get(name, DEFAULT_SHIFTS)))
        except (ValueError, ZoneInfoNotFoundError) as error:
            raise SettingsError(f"Bad setting {name}={given.get(name)!r:.80}: {error}.") from None

    def as_settings(self) -> dict[str, str]:
        return {"timezone": self.timezone, "shifts": ",".join(self.shifts)}

    def local(self, moment: datetime) -> datetime:
        return moment.astimezone(ZoneInfo(self.timezone))

    def day(self, day: date) -> Period:
        """Return the shifts of that date together. The last may end on the next."""
        return Period(self._starts(day)[0], self._starts(day + _DAY)[0])

    def shift_at(self, moment: datetime) -> Period:
        return next(self.shifts_in(Period(moment, moment + timedelta(microseconds=1))))

    def shifts_in(self, period: Period) -> Iterator[Period]:
        """Yield each whole shift that overlaps the period."""
        day = self.local(period.start).date() - _DAY
        while self.day(day).start < period.end:
            for start, end in pairwise([*self._starts(day), self.day(day).end]):
                if max(start, period.start) < min(end, period.end):
                    yield Period(start, end)
            day += _DAY

    def parse_time(self, text: str | None, is_end: bool = False) -> datetime | None:
        """Read a time on the plant's clocks. A date alone stands for all its shifts."""
        if not text:
            return None
        with suppress(ValueError):
            moment = datetime.fromisoformat(text.strip())
            if moment.year in _YEARS:
                with suppress(ValueError):
                    return self.day(date.fromisoformat(text.strip()))[is_end]
                zone = moment.tzinfo or ZoneInfo(self.timezone)
                return moment.replace(tzinfo=zone, second=0, microsecond=0).astimezone(UTC)
        raise InputError(f"{text!r:.60} is no time. Write 2026-03-29, or 2026-03-29T14:00.")

    def _starts(self, day: date) -> list[datetime]:
        zone = ZoneInfo(self.timezone)
        days = (day + _DAY * (start < self.shifts[0]) for start in self.shifts)
        clocks = map(time.fromisoformat, self.shifts)
        starts = (datetime.combine(*one, zone) for one in zip(days, clocks, strict=True))
        return sorted(start.astimezone(UTC) for start in starts)


def _of_the_home() -> Mapping[str, Any]:
    """Return what the home's coach.yaml says. Other mistakes in it must not stop a server."""
    with suppress(OSError, ValueError):
        values = parse_yaml((home_folder() / "coach.yaml").read_bytes())
        if isinstance(values, dict):
            return values
    return {}
